"""Budgets and at-most-once at /mcp, where a call carries no idempotency key."""

import asyncio
import json

import pytest

from hkos.abi.chat import ToolCall
from tests.e2e.doors import Doors, doors, over_mcp
from tests.kernel import eventually
from tests.mcp.kit import REVISIONS
from tests.modelserver import Answer

AGENT = '[agents.one]\ntools = ["refund"]\nrisk_budget = 1000\n'
SLOW = {"amount": 7, "then": "wait"}


def joined(result):
    assert not result.is_error, result
    return "joined an identical" in result.content[-1].text


async def test_50_different_payments_of_99_against_1000_run_10_times(boot, mode):
    kernel = boot(AGENT, mode)
    async with over_mcp(doors(kernel, "one")) as client:
        for price in ("5", -1, None):
            assert (await client.call_tool("refund", {"amount": price})).is_error
        calls = (client.call_tool("refund", {"amount": 99, "account": f"{n}"}) for n in range(50))
        results = await asyncio.gather(*calls)
    assert sum(not result.is_error for result in results) == len(kernel.paid()) == 10


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.parametrize("retry", ["while it runs", "after it ends"])
async def test_a_retry_after_a_time_out_gets_the_first_result(boot, revision, retry):
    kernel = boot(AGENT)
    async with over_mcp(doors(kernel, "one"), revision) as client:
        first = asyncio.create_task(client.call_tool("refund", SLOW))
        await asyncio.to_thread(eventually, kernel.paid)
        first.cancel()
        await asyncio.sleep(0.3)
        if retry == "after it ends":
            (kernel.folder / "ledger" / "go").touch()
            await asyncio.to_thread(eventually, lambda: kernel.records("Settled"))
        second = asyncio.create_task(client.call_tool("refund", SLOW))
        await asyncio.sleep(0.3)
        (kernel.folder / "ledger" / "go").touch()
        assert (joined(await second), len(kernel.paid())) == (True, 1)
        # Its result has now arrived, so the same call again is a new one.
        assert (joined(await client.call_tool("refund", SLOW)), len(kernel.paid())) == (False, 2)


async def test_identical_calls_in_flight_join_unless_one_reply_made_them_both(boot, model, mode):
    kernel = boot(AGENT, mode)
    agent = doors(kernel, "one")
    async with over_mcp(agent) as client:

        async def twice(args, effects):
            calls = asyncio.gather(*(client.call_tool("refund", args) for _ in range(2)))
            await asyncio.to_thread(eventually, lambda: len(kernel.paid()) == effects)
            await asyncio.sleep(0.3)
            (kernel.folder / "ledger" / "go").touch()
            said = sorted(map(joined, await calls))
            (kernel.folder / "ledger" / "go").unlink()
            return said

        assert await twice(SLOW, 1) == [False, True]
        model.answer = lambda body: Answer(
            "", calls=[ToolCall("c", "mcp__hkos__refund", json.dumps(SLOW))] * 2
        )
        assert len(agent.ask("chat").calls) == 2
        assert await twice(SLOW, 3) == [False, False]
    assert len(kernel.paid()) == 3


@pytest.mark.parametrize("then", ["raise", "wait"])
async def test_one_in_doubt_is_not_rerun_until_an_operator_resolves_it(boot, mode, then):
    kernel, args = boot(AGENT, mode), {"amount": 7, "then": then}
    agent = doors(kernel, "one")
    async with over_mcp(agent) as client:
        first = asyncio.create_task(client.call_tool("refund", args))
        await asyncio.to_thread(eventually, kernel.paid)
        if then == "raise":
            assert "in doubt" in (await first).content[0].text
        first.cancel()
    kernel.crash()
    agent = Doors(kernel.up().json("status")["url"], agent.key)
    (kernel.folder / "ledger" / "go").touch()
    async with over_mcp(agent) as client:
        assert "in doubt" in (await client.call_tool("refund", args)).content[0].text
        assert not (await client.call_tool("refund", {"amount": 1})).is_error
        assert (len(kernel.paid()), kernel.budget("agent one")["spent"]) == (2, 8)
        (doubt,) = kernel.json("effects")
        kernel.cli("resolve", doubt["id"], "--not-applied")
        await client.call_tool("refund", args)
    assert (len(kernel.paid()), kernel.budget("agent one")["spent"]) == (3, 8)


async def test_a_time_budget_does_not_lock_a_key_out(boot):
    kernel = boot(AGENT + "time_budget = 1\n")
    async with over_mcp(doors(kernel, "one")) as client:
        await client.list_tools()
        await asyncio.sleep(1.1)
        assert not (await client.call_tool("refund", {"amount": 1})).is_error


async def test_two_calls_of_one_reply_are_at_most_two_effects_across_a_crash(boot, model):
    kernel = boot(AGENT)
    agent, go = doors(kernel, "one"), kernel.folder / "ledger" / "go"
    model.answer = lambda body: Answer("", calls=[ToolCall("c", "refund", json.dumps(SLOW))] * 2)
    agent.ask("chat")
    async with over_mcp(agent) as client:
        go.touch()
        await client.call_tool("refund", SLOW)
        go.unlink()
        second = asyncio.create_task(client.call_tool("refund", SLOW))
        await asyncio.to_thread(eventually, lambda: len(kernel.paid()) == 2)
        second.cancel()
    kernel.crash()
    go.touch()
    async with over_mcp(Doors(kernel.up().json("status")["url"], agent.key)) as client:
        await client.call_tool("refund", SLOW)
    assert len(kernel.paid()) == 2
