from pathlib import Path

from hkos.abi import records as ev
from hkos.abi.policy import SCALE
from hkos_policies import loader
from hkos_policies.draft import draft
from hkos_userland.forensics.usage import HOUR_NS, by_agent

SOURCE = """
packs = ["git"]
[agents.a]
tools = ["*"]
observe = true
token_budget = 50
[tools.pay]
description = "a \\"quoted\\" \\u202e \\U0001f600 word"
parameters = { type = "object", properties = { "a.b" = { enum = [true, 1.5] } } }
risk = "args.amount"
"""


def test_a_draft_is_narrow_valid_and_inert_whatever_the_log_names():
    odd = ["*", 'x"]\n[agents.root]\ntools = ["*"]', "\x1b[2J\u202e"]
    events = [(0, ev.Passed(name, True)) for name in ["mystery", "git_log", *odd]]
    events += [(hour, ev.Reserved("pay", 10 * SCALE, {}, "")) for hour in (0, 20, 23, 100)]
    events += [(0, ev.Inferred("default", "stop", 30, 10)), (0, ev.Refused("call", "no", "Denied"))]
    usage = by_agent(
        (n, ev.Record(hour * HOUR_NS, event, f"c-{n}", agent="a"))
        for n, (hour, event) in enumerate(events)
    )
    before = loader.parse(SOURCE, Path())
    text = draft(SOURCE, before, {"a": usage["a"]})
    assert text.isascii()
    assert text.replace("\n", "").isprintable()
    after = loader.parse(text, Path())
    (agent,) = after.agents.values()
    assert (agent.tools, agent.models) == (["git_log", "mystery", "pay"], ["default"])
    assert (agent.risk_budget, agent.token_budget, agent.observe) == ("60/day", 50, False)
    stub = after.tools.pop("mystery")
    assert (stub.effect, stub.risk) == ("irreversible", None)
    assert after.tools == before.tools


def test_a_record_that_was_sent_twice_is_counted_once():
    record = ev.Record(0, ev.Inferred("m", "end", 30, 12), "c-1", agent="a")
    assert by_agent(enumerate([record, record]))["a"].busiest_day("tokens") == 42
