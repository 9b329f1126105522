"""A held call, from the agent's side and on every door."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import hkos
from hkos.abi.chat import ToolCall
from tests.e2e.doors import APIS, doors, over_mcp
from tests.kernel import eventually
from tests.modelserver import Answer

AGENTS = """
[agents.one]
tools = ["pay", "lookup", "send_money"]
risk_budget = 2000
[agents.two]
tools = ["pay"]
[agents.patient]
tools = ["send_money"]
approval_wait = "1m"
[tools.send_money]
risk = "args.amount"
approve_if = "args.amount > 500"
"""
BIG = {"amount": 600, "account": "house-1"}


def held(call, *args, **options):
    with pytest.raises(hkos.ApprovalPending) as hold:
        call(*args, **options)
    return hold.value.id


def test_an_approval_is_for_those_arguments_and_that_agent_once_across_a_crash(boot, mode):
    kernel = boot(AGENTS, mode)
    one, two = kernel.key("one"), kernel.key("two")
    with hkos.connect(one) as task:
        id = held(task.irrev_commit, "pay", BIG, key="A")
        assert held(task.tool_invoke, "pay", BIG, key="A") == id
    kernel.crash()
    kernel.up()
    kernel.cli("approve", id)
    kernel.crash()
    kernel.up()
    with hkos.connect(one) as task, hkos.connect(two) as stranger, ThreadPoolExecutor(8) as pool:
        assert held(task.irrev_commit, "pay", BIG | {"amount": 601}) != id
        assert held(stranger.irrev_commit, "pay", BIG) != id
        racing = [pool.submit(task.irrev_commit, "pay", BIG, key=f"{n}") for n in range(8)]
        assert sum(call.exception() is None for call in racing) == 1
    assert len(kernel.paid()) == 1
    assert kernel.budget("agent one")["spent"] == 600


def test_a_call_can_wait_for_its_answer(boot, mode):
    kernel = boot(AGENTS, mode)
    with hkos.connect(kernel.key("one")) as task, ThreadPoolExecutor() as pool:
        calls = {
            n: pool.submit(task.irrev_commit, "pay", BIG | {"amount": n}, wait=60)
            for n in (600, 700)
        }
        eventually(lambda: len(kernel.json("approvals")) == 2)
        for hold in kernel.json("approvals"):
            kernel.cli("approve" if hold["args"]["amount"] == 700 else "deny", hold["id"])
        assert calls[700].result() == {"paid": 700}
        with pytest.raises(hkos.Denied, match="operator denied"):
            calls[600].result()
    assert len(kernel.paid()) == 1


def test_a_hold_expires(boot):
    kernel = boot('[kernel]\napproval_expiry = "1s"\n' + AGENTS)
    with hkos.connect(kernel.key("one")) as task:
        id = held(task.irrev_commit, "pay", BIG)
        eventually(lambda: kernel.json("approvals") == [])
        assert kernel.run("approve", id).returncode == 1
        assert held(task.irrev_commit, "pay", BIG) != id


def test_an_appeal_lets_one_refused_call_through(boot, mode):
    kernel, unlucky = boot(AGENTS, mode), BIG | {"amount": 13}
    with hkos.connect(kernel.key("one")) as task:
        for tool, args in (("pay", unlucky), ("lookup", {"order": "secret"})):
            id = task.appeal(tool, args, "The customer insists.")
            assert kernel.json("approvals")[0]["appeal"] == "The customer insists."
            kernel.cli("approve", id)
            assert task.tool_invoke(tool, args)
            with pytest.raises(hkos.Denied, match="deny_if"):
                task.tool_invoke(tool, args)
        with pytest.raises(hkos.Denied, match="no right"):
            task.appeal("refund", {"amount": 1}, "Please.")
    assert len(kernel.paid()) == 1


@pytest.mark.parametrize("api", APIS)
def test_of_two_parallel_calls_the_held_one_goes_later_and_the_other_once(boot, model, api, mode):
    kernel = boot(AGENTS, mode)
    client = doors(kernel, "one")
    small, big = (ToolCall("same", "send_money", json.dumps({"amount": n})) for n in (5, 600))
    model.answer = lambda body: Answer("", calls=[big, small])
    said = client.ask(api, stream=True)
    (hold,) = kernel.json("approvals")
    assert (said.calls, hold["id"] in said.text) == ([("send_money", {"amount": 5})], True)
    kernel.cli("approve", hold["id"])
    model.answer = lambda body: Answer("", calls=[big, big])
    assert client.ask(api).calls == [("send_money", {"amount": 600})]
    assert kernel.budget("agent one")["spent"] == 605


def test_an_unmodified_agent_can_be_kept_waiting(boot, model):
    kernel = boot(AGENTS)
    model.answer = lambda body: Answer("", calls=[ToolCall("c", "send_money", '{"amount": 600}')])
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(doors(kernel, "patient").ask, "chat")
        kernel.cli("approve", eventually(lambda: kernel.json("approvals"))[0]["id"])
        assert asking.result().calls == [("send_money", {"amount": 600})]


async def test_a_hold_at_mcp_is_a_result_that_says_what_to_do(boot, mode):
    kernel = boot(AGENTS, mode)
    async with over_mcp(doors(kernel, "one")) as client:
        first = await client.call_tool("pay", BIG)
        (hold,) = kernel.json("approvals")
        assert (first.is_error, f"hkos approve {hold['id']}" in first.content[0].text) == (
            True,
            True,
        )
        kernel.cli("approve", hold["id"])
        assert [(await client.call_tool("pay", BIG)).is_error for _ in range(2)] == [False, True]
    assert len(kernel.paid()) == 1


def test_a_webhook_hears_of_each_hold_once_and_of_no_argument(boot, model, mode):
    address = {"HOOK": f"{model.url}/hook"}
    kernel = boot('[kernel]\napproval_webhook_env = "HOOK"\n' + AGENTS, mode, env=address)
    with hkos.connect(kernel.key("one")) as task:
        ids = [held(task.irrev_commit, "pay", BIG | {"amount": n}) for n in (600, 600, 700)]
    eventually(lambda: len(model.requests) == 2)
    assert {told["id"] for told in model.requests} == set(ids)
    assert (model.paths, "house-1" in str(model.requests)) == (["/v1/hook"] * 2, False)
    assert model.url not in json.dumps(kernel.records())
