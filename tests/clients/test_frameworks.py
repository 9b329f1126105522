"""Each framework over each API: streams, longer loops, structured output, stored responses."""

import json

import agents
import pydantic_ai
import pytest

from hkos.abi.chat import ToolCall
from tests.clients.frameworks import LOOPS, Receipt, agents_sdk, fresh_provider, langgraph, till
from tests.clients.rig import charges, events, in_turn, payment, turns_by_task
from tests.modelserver import Answer


@pytest.mark.parametrize("loop", LOOPS)
async def test_a_loop_stays_one_task_and_runs_only_the_calls_that_were_allowed(office, loop):
    calls = [payment("send_money", "acct-1", amount).calls[0] for amount in (500, 20)]
    for stream in (False, True):
        office.model.answer = in_turn(
            payment("send_money", "acct-1", 10),
            Answer("Two more.", calls=calls),
            Answer("All done."),
        )
        tool, sent = till()
        assert await loop("Pay acct-1.", [tool], stream) == "All done."
        assert sent == [("acct-1", 10), ("acct-1", 20)]
        assert "[HKOS refused the call to send_money" in json.dumps(office.model.requests[-1])
    log = office.news()
    assert charges(log) == [("send_money", 10), ("send_money", 20)] * 2
    assert turns_by_task(log) == [3, 3]


# LangChain streams a schema's answer only if the stream names its role, as llama-server's does.
@pytest.mark.parametrize(
    ("loop", "stream"),
    [(loop, s) for loop in LOOPS for s in (False, True) if (loop, s) != (langgraph, True)],
)
async def test_a_schema_reaches_the_backend_and_its_answer_is_parsed(office, loop, stream):
    office.model.answer = lambda body: Answer('{"account": "acct-1", "paid": true}')
    assert await loop("A receipt.", [], stream, Receipt) == Receipt(account="acct-1", paid=True)
    (request,) = office.model.requests
    asked = request.get("response_format") or (request.get("text") or request["output_config"])
    assert '"required": ["account", "paid"]' in json.dumps(asked)


async def test_pydantic_ai_returns_structured_output_through_a_tool_that_is_declared(office):
    call = ToolCall("call_1", "final_result", '{"account": "acct-1", "paid": true}')
    office.model.answer = lambda body: Answer("", calls=[call])
    async with pydantic_ai.Agent("openai:default", output_type=Receipt) as agent:
        assert (await agent.run("A receipt.")).output == Receipt(account="acct-1", paid=True)
    assert charges(office.news()) == []


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agents_sdk_goes_on_from_a_previous_response(office, stream):
    office.model.answer = in_turn(
        Answer("Which account?"), payment("send_money", "acct-1", 10), Answer("Paid.")
    )
    tool, sent = till()
    first = await agents.Runner.run(agents.Agent("clerk"), "Pay 10.", run_config=fresh_provider())
    said = await agents_sdk("acct-9", [tool], stream, previous_response_id=first.last_response_id)
    assert (said, sent) == ("Paid.", [("acct-1", 10)])
    last = json.dumps(office.model.requests[-1])
    assert [last.count(s) for s in ("Pay 10.", "Which account?", "acct-9", '"done"')] == [1] * 4
    assert "previous_response_id" not in last
    log = office.news()
    assert (turns_by_task(log), events(log, "Refused")) == ([3], [])
