"""`hkos reload`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hkos
from tests.kernel import eventually
from tests.mcp.kit import Desk, listed
from tests.modelserver import Answer

CONFIG = """
[agents.pay]
tools = ["*"]
risk_budget = 100
token_budget = 1000000
"""
ADDED = """
[tools.peek]
python = "shop:lookup"
effect = "read"
"""
HELLO = [{"role": "user", "content": "hello"}]


def edit(kernel, *changes):
    text = (path := kernel.folder / "hkos.toml").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def test_a_reload_keeps_spending_and_calls_in_flight_and_outlasts_a_crash(boot, mode):
    kernel = boot(CONFIG, mode)
    key = kernel.key("pay")
    with hkos.connect(key=key) as slow, hkos.connect(key=key) as task, ThreadPoolExecutor() as pool:
        task.llm_infer(HELLO, max_tokens=8)
        flying = pool.submit(slow.irrev_commit, "refund", {"amount": 40, "then": "wait"})
        eventually(kernel.paid)
        edit(
            kernel,
            ("risk_budget = 100", "risk_budget = 50"),
            ("token_budget = 1000000", "token_budget = 1" + ADDED),
            ('[tools.nap]\npython = "shop:nap"\neffect = "read"', ""),
        )
        reloaded = kernel.run("reload")
        (kernel.folder / "ledger" / "go").touch()
        assert reloaded.returncode == 0, reloaded.stderr
        assert flying.result() == {"paid": 40}
        assert task.tool_invoke("peek", {"order": "A"})["order"] == "A"
        with pytest.raises(hkos.OverBudget, match="10 of 50"):
            task.irrev_commit("refund", {"amount": 11})
        with pytest.raises(hkos.OverBudget):
            task.llm_infer(HELLO, max_tokens=8)
        with pytest.raises(hkos.Invalid, match="runs no tool"):
            task.tool_invoke("nap", {"seconds": 0})

    (kernel.folder / "hkos.toml").write_text("not what is in force")
    for name in ("audit", "gate", "spawner") if mode == "micro" else kernel.pids():
        kernel.kill(name)
    with hkos.connect(key=key) as task:
        assert task.tool_invoke("peek", {"order": "B"})["order"] == "B"
        with pytest.raises(hkos.OverBudget, match="10 of 50"):
            task.irrev_commit("refund", {"amount": 11})


def test_a_typo_or_a_change_that_needs_a_restart_keeps_the_old_policy(boot):
    kernel = boot(CONFIG)
    edit(kernel, ("risk_budget = 100", "risk_budget = 0"), ("args.amount", "arg.amount"))
    typo = kernel.run("reload")
    assert (typo.returncode, "unknown name 'arg'" in typo.stderr) == (2, True)
    edit(kernel, ("arg.amount", "args.amount"), ("[kernel]", "[kernel]\nwindow_ms = 1"))
    edit(kernel, ("[models.default]", "[models.other]"))
    restart = kernel.run("reload")
    assert restart.returncode == 2
    assert "[kernel] window_ms, [models.default], [models.other]" in restart.stderr
    with hkos.connect(key=kernel.key("pay")) as task:
        assert task.irrev_commit("refund", {"amount": 5}) == {"paid": 5}
        assert kernel.records("Reloaded") == []

        edit(kernel, ("window_ms = 1", ""), ("models.other", "models.default"))
        edit(kernel, ("[agents.pay]", "[agents.watched]\nobserve = true"))
        kernel.cli("reload")
        assert kernel.json("status")["observed"] == ["watched"]
        with pytest.raises(hkos.Denied):
            task.irrev_commit("refund", {"amount": 0})


def test_a_stream_outlasts_a_reload(boot, model):
    kernel, asked, go = boot(CONFIG), threading.Event(), threading.Event()
    model.answer = lambda body: asked.set() or Answer("one two", wait=go)
    with hkos.connect(key=kernel.key("pay")) as task, ThreadPoolExecutor() as pool:
        pieces = pool.submit(lambda: list(task.llm_stream(HELLO)))
        asked.wait()
        edit(kernel, ("token_budget = 1000000", "token_budget = 1"))
        reloaded = kernel.run("reload")
        go.set()
        assert (reloaded.returncode, pieces.result()) == (0, ["one", " two"])


async def test_mcp_clients_hear_of_a_changed_tool(tmp_path):
    changed = asyncio.Event()
    with Desk(tmp_path, CONFIG, '[tools.echo]\ncommand = ["cat"]\ndescription = "Old."') as kernel:
        async with kernel.client(kernel.key("pay"), on_change=changed.set) as session:
            assert (await listed(session))["echo"].description == "Old."
            edit(kernel, ("Old.", "New."))
            kernel.cli("reload")
            await asyncio.wait_for(changed.wait(), 10)
            assert (await listed(session))["echo"].description == "New."
