"""A tool call gets one verdict, whichever door it leaves by and whichever API wrote it."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import hkos
from hkos.abi.chat import ToolCall
from tests.e2e.doors import APIS, STATUS_ERRORS, Said, doors
from tests.modelserver import Answer

POLICY = """
[agents.one]
tools = ["send_money", "weather", "refund", "lookup", "own_*"]
risk_budget = 1000
[agents.searcher]
provider_tools = ["web_search"]
[tools.send_money]
risk = "args.amount"
deny_if = "args.amount > 100"
[tools.weather]
effect = "read"
[tools.wipe_disk]
risk = 0
"""


def script(model, *calls):
    made = [
        ToolCall("same-id", name, a if isinstance(a, str) else json.dumps(a)) for name, a in calls
    ]
    model.answer = lambda body: Answer("One moment.", calls=made)


def every_way(client, task):
    for api, stream in itertools.product(APIS, (False, True)):
        yield client.ask(api, stream=stream, tools=["send_money"])
    reply = task.llm_infer("hello")
    yield Said(reply.text, [(call.name, call.args) for call in reply.tool_calls])


@pytest.mark.parametrize(
    ("backend", "mode"), [*zip(APIS, ("hybrid", "macro", "micro"), strict=True)]
)
def test_the_same_calls_get_the_same_verdicts_on_every_door(boot, model, backend, mode):
    kernel = boot(POLICY, mode, f'api = "{backend}"')
    client = doors(kernel, "one")
    allowed = [
        ("send_money", {"amount": 10}),
        ("weather", {}),
        ("refund", {"amount": 5}),
        ("mcp__hkos__lookup", {"order": "secret"}),
    ]
    forbidden = [
        ("wipe_disk", {"disk": "never shown"}),
        ("send_money", {"amount": 101, "to": "never shown"}),
        ("send_money", {"amount": "1", "to": "never shown"}),
        ("own_undeclared", {}),
        ("lookup", {"order": "secret"}),
        ("mcp__other__refund", {}),
    ]
    with hkos.connect(client.key) as task:
        script(model, *forbidden[:2], *allowed, *forbidden[2:])
        some = list(every_way(client, task))
        script(model, *forbidden)
        none = list(every_way(client, task))
    assert [said.calls for said in some] == [allowed] * 7
    assert [said.calls for said in none] == [[]] * 7
    for said in some + none:
        assert said.text.startswith("One moment.")
        assert all(
            why in said.text for why in ("no right to call", "deny_if", "cannot judge", "no price")
        )
        assert "never shown" not in said.text
    # The refund is the kernel's own tool, which is charged only when it runs.
    assert kernel.budget("agent one")["spent"] == 7 * 10
    refused = kernel.records("Refused")
    waiting = [each for each in refused if each["event"]["code"] == "ApprovalPending"]
    assert len(refused) - len(waiting) == 14 * (len(forbidden) - 1)
    # Each of the 13 tasks is on record once as having met the hold: the SDK's asked twice.
    tasks = [each["task"] for each in (*kernel.records("Held"), *waiting)]
    assert len(tasks) == len(set(tasks)) == 13
    assert [hold["tool"] for hold in kernel.json("approvals")] == ["own_undeclared"]


@pytest.mark.parametrize("backend", APIS)
def test_with_a_key_given_twice_the_agent_gets_exactly_what_was_judged(boot, model, backend):
    client = doors(boot(POLICY, model_keys=f'api = "{backend}"'), "one")
    script(model, ("send_money", '{"amount": 999, "amount": 1}'))
    reply = client.openai.chat.completions.with_raw_response.create
    for stream in (False, True):
        sent = reply(model="m", messages=[{"role": "user", "content": "pay"}], stream=stream)
        text = sent.http_response.read().decode()
        assert r"amount\":1}" in text.replace(" ", "")
        assert text.count("amount") == 1


def test_50_payments_of_99_under_a_cap_of_100_with_a_budget_of_1000_release_10(boot, model, mode):
    kernel = boot(POLICY, mode)
    client = doors(kernel, "one")
    script(model, ("send_money", {"amount": 99}))
    with ThreadPoolExecutor(25) as pool:
        said = list(
            pool.map(lambda n: client.ask(APIS[n % 3], f"pay {n}", stream=n % 2), range(50))
        )
    assert sum(len(each.calls) for each in said) == 10
    kernel.crash()
    kernel.up()
    assert kernel.budget("agent one")["spent"] == 990
    records = kernel.records()
    for at, record in enumerate(records):
        if record["event"].get("outcome") == "released":
            cause = record["call"].partition(".")[0]
            assert any(r.get("call") == cause and "prompt" in r["payloads"] for r in records[:at])


def test_tools_that_the_provider_runs_are_off_unless_listed(boot, model):
    kernel = boot(POLICY, model_keys='api = "responses"')
    search = {"tools": [{"type": "web_search"}]}
    with pytest.raises(STATUS_ERRORS, match="provider_tools") as refusal:
        doors(kernel, "one").ask("responses", extra_body=search)
    assert (refusal.value.status_code, model.requests) == (403, [])
    doors(kernel, "searcher").ask("responses", extra_body=search)
    assert model.requests[0]["tools"] == search["tools"]
    own = {"type": "function", "name": "weather"}
    doors(kernel, "one").ask("responses", extra_body={"tools": [own, *search["tools"]]})
    assert model.requests[1]["tools"] == [own]
    assert kernel.records("Refused")[-1]["event"]["target"] == "web_search"
