import json

import hkos
from hkos.abi.chat import ToolCall
from hkos_userland.agents.planner import plan
from hkos_userland.agents.react import react
from tests.modelserver import Answer

AGENT = '[agents.one]\ntools = ["lookup", "refund"]\nrisk_budget = 100\n'


def calls(*pairs):
    return Answer("", calls=[ToolCall("same id", name, arguments) for name, arguments in pairs])


async def test_react_shows_the_model_results_and_refusals(boot, model):
    kernel = boot(AGENT)
    script = [
        calls(("lookup", '{"order": "A1"}'), ("nap", "{}")),
        calls(("refund", '{"amount": 500}'), ("refund", '{"amount": 50}')),
        Answer("Refunded 50."),
    ]
    model.answer = lambda body: script.pop(0)
    async with hkos.aconnect(kernel.key("one")) as task:
        result = await react(task, "Refund A1")
    seen = [json.loads(m["content"]) for m in result.messages if m["role"] == "tool"]
    assert ["error" in shown for shown in seen] == [False, True, False]
    said = [m["content"] for m in result.messages if m["role"] == "assistant"]
    assert 'no right to call "nap"' in said[0]
    assert (result.answer, len(kernel.paid())) == ("Refunded 50.", 1)


async def test_react_stops_acting_when_an_effect_is_in_doubt(boot, model):
    kernel = boot(AGENT)
    model.answer = lambda body: calls(("refund", '{"amount": 1, "then": "raise"}'))
    async with hkos.aconnect(kernel.key("one")) as task:
        await react(task, "Refund A1")
    assert (len(kernel.paid()), len(model.requests)) == (1, 2)


async def test_the_planner_gives_each_worker_only_its_steps_tools(boot, model):
    kernel = boot(AGENT)
    steps = [{"goal": goal, "tools": [goal]} for goal in ("lookup", "refund", "nap")]

    def answer(body):
        if "response_format" in body:
            return Answer(json.dumps({"steps": steps}))
        if "tools" in body and body["messages"][-1]["role"] == "user":
            return calls(("refund", '{"amount": 5}'))
        return Answer(body["messages"][-1]["content"])

    model.answer = answer
    async with hkos.aconnect(kernel.key("one")) as task:
        looker, payer, napper = (await plan(task, "Do it all")).reports
    assert "no right to call" in looker.answer
    assert json.loads(payer.answer) == {"paid": 5}
    assert "cannot pass on" in napper.answer
    assert len(kernel.paid()) == 1
