"""`hkos policy explain`, `learn` and `packs`."""

import pytest

import hkos
from tests.kernel import Kernel

CONFIG = """
[agents.pay]
tools = ["wi*", "lookup", "nap"]
risk_budget = 1000

[tools.wire]
python = "shop:refund"
write = ["./ledger"]
risk = "args.amount"
deny_if = "args.amount <= 0"
approve_if = "args.amount > 500"
known = ["acct-*"]
"""


def test_explain_agrees_with_the_kernel_and_learn_narrows_to_what_ran(boot):
    kernel = boot(CONFIG)
    with hkos.connect(key=kernel.key("pay")) as task:
        task.irrev_commit("wire", {"amount": 100})
        with pytest.raises(hkos.ApprovalPending) as held:
            task.irrev_commit("wire", {"amount": 600})
        with pytest.raises(hkos.OverBudget) as short:
            task.irrev_commit("wire", {"amount": 901})
        task.tool_invoke("lookup", {"order": "A"})
    kernel.cli("approve", held.value.id)

    def explain(*arguments):
        return kernel.json("policy", "explain", *arguments)

    assert explain("pay", "wire", '{"amount": 901}')["reason"] == str(short.value)
    assert held.value.id in explain("pay", "wire", '{"amount": 600}')["reason"]
    (refused,) = kernel.records("Refused")
    kernel.down()
    then = explain(refused["seq"])
    assert (then["verdict"], then["steps"]["budgets"][-1]["left"]) == ("refused", 900)
    assert "args.amount > 500.0 -> true" in kernel.cli("policy", "explain", held.value.id)

    (kernel.folder / "draft.toml").write_text(text := kernel.cli("policy", "learn"))
    assert 'tools = ["lookup", "wire"]\nrisk_budget = "200/day"' in text
    assert explain("pay", "nap", "--config", "draft.toml")["verdict"] == "refused"


def test_explain_and_packs_need_no_kernel(tmp_path):
    (tmp_path / "ledger").mkdir()
    kernel = Kernel(tmp_path, CONFIG.replace('"lookup", "nap"', ""))
    found = kernel.json("policy", "explain", "pay", "wire", '{"amount": 5, "to": ["acct-1", "x"]}')
    assert (found["verdict"], found["if_untraced"]["verdict"]) == ("allowed", "held")
    assert [(t["argument"], t["known"]) for t in found["targets"]] == [
        ("to[0]", True),
        ("to[1]", False),
    ]
    assert (found["steps"]["right"], found["steps"]["price"]) == ("wi*", 5)
    assert kernel.run("policy", "explain", "pay", "wire", "[").returncode == 2
    assert "[tools.fetch]" in kernel.cli("policy", "packs", "fetch")
    assert not kernel.home.exists()
