import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hkos
from tests.kernel import eventually
from tests.modelserver import Answer

TEAMS = """
[agents.refunds]
tools = ["lookup", "refund", "nap"]
risk_budget = 100
[agents.faq]
tools = ["look*"]
models = []
"""


def test_an_agent_may_do_only_what_is_granted(boot, mode):
    kernel = boot(TEAMS, mode)
    with hkos.connect(kernel.key("faq")) as task:
        assert task.tool_invoke("lookup", {"order": "A1"})["order"] == "A1"
        (tool,) = task.tools()
        assert tool["function"]["description"] == "Find an order."
        assert tool["function"]["parameters"]["required"] == ["order"]
        for forbidden in (
            lambda: task.tool_invoke("refund", {"amount": 1}),
            lambda: task.irrev_commit("refund", {"amount": 1}),
            lambda: task.tool_invoke("lookup", {"order": "secret"}),
            lambda: task.llm_infer("hello"),
            lambda: task.fork(tools=["refund"]),
            lambda: task.fork(tools=["*"]),
            lambda: task.fork(priority="urgent"),
        ):
            with pytest.raises(hkos.Denied):
                forbidden()
        with pytest.raises(hkos.ToolFailed, match="KeyError"):
            task.tool_invoke("lookup", {"order": "missing"})
    assert kernel.paid() == []
    assert len(kernel.records("Refused")) == 7


def test_a_child_is_narrower_and_ends_with_its_parent(boot, mode):
    kernel = boot(TEAMS, mode)
    with hkos.connect(kernel.key("refunds")) as task:
        child = task.fork(tools=["lookup"], risk_budget=0, writes=["scratch/*"])
        grandchild = child.fork()
        grandchild.mem_write("scratch/a", 1)
        for forbidden in (
            lambda: grandchild.irrev_commit("refund", {"amount": 1}),
            lambda: grandchild.mem_write("notes", 1),
            lambda: child.fork(tools=["refund"]),
            lambda: child.fork(risk_budget=1),
        ):
            with pytest.raises(hkos.Denied):
                forbidden()
        assert [row["parent"] for row in kernel.json("ps")] == [None, task.id, child.id]
        child.close()
        with pytest.raises(hkos.Denied, match="has ended"):
            grandchild.mem_read("scratch/a")
        assert task.mem_read("scratch/a") == 1
    assert kernel.json("ps") == []


def test_revoking_a_capability_takes_it_from_the_whole_subtree(boot, mode):
    kernel = boot(TEAMS, mode)
    key = kernel.key("refunds")
    with hkos.connect(key) as task, hkos.connect(key) as other:
        grandchild = task.fork().fork(tools=["lookup"])
        point = task.checkpoint()
        held = kernel.json("ps", task.id)["capabilities"]
        kernel.cli("revoke", next(c["id"] for c in held if c["resource"] == "lookup"))
        task.restore(point)
        for _ in range(2):
            for loser in (task, grandchild):
                with pytest.raises(hkos.Denied, match="no right"):
                    loser.tool_invoke("lookup", {"order": "A1"})
            assert other.tool_invoke("lookup", {"order": "A1"})
            kernel.down()
            kernel.up()


def test_revoking_a_key_stops_its_calls_in_flight(boot, model, mode):
    kernel = boot(TEAMS, mode)
    key = kernel.key("refunds")
    model.answer = lambda body: Answer(wait=threading.Event())
    with hkos.connect(key) as task, ThreadPoolExecutor() as pool:
        thinking = pool.submit(task.llm_infer, "hello")
        eventually(lambda: model.requests)
        (listed,) = kernel.json("key", "list")
        kernel.cli("key", "revoke", listed["id"])
        with pytest.raises(hkos.Denied):
            thinking.result()
    assert model.abandoned.wait(10)
    with pytest.raises(hkos.Denied, match="unknown or revoked"):
        hkos.connect(key)
    assert listed["id"] in [record["event"]["target"] for record in kernel.records("Refused")]
    assert key not in kernel.cli("audit", "log", "--json", "--payloads")


def test_the_time_budget_cuts_a_call_short_and_refuses_the_next(boot, mode):
    kernel = boot(TEAMS, mode)
    with hkos.connect(kernel.key("refunds"), time_budget=1) as task:
        child = task.fork(time_budget=1000)
        with pytest.raises(hkos.OverBudget, match="time budget"):
            child.tool_invoke("nap", {"seconds": 1000})
        time.sleep(0.01)
        for late in (lambda: task.mem_read("a"), task.fork, task.checkpoint):
            with pytest.raises(hkos.OverBudget, match="time budget"):
                late()
    assert kernel.json("ps") == []


def test_a_narrower_policy_binds_tasks_that_were_already_running(boot):
    kernel = boot(TEAMS)
    with hkos.connect(kernel.key("refunds")) as task:
        task.irrev_commit("refund", {"amount": 50})
        kernel.down()
        path = kernel.folder / "hkos.toml"
        path.write_text(path.read_text().replace('"lookup", ', "").replace("= 100", "= 20"))
        kernel.up()
        with pytest.raises(hkos.Denied):
            task.tool_invoke("lookup", {"order": "A1"})
        with pytest.raises(hkos.OverBudget, match="0 of 20"):
            task.irrev_commit("refund", {"amount": 1})
