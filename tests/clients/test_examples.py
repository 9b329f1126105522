"""Each file in examples/, run as a user runs it, under the file beside it."""

import json

import pytest

from tests.clients.rig import EXAMPLES, charges, events, in_turn, payment, turns_by_task

KERNEL_RUNS = {"with_hkos.py", "with_agents_sdk_mcp.py"}


@pytest.mark.parametrize("scripted", ["chat"], indirect=True)
@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES.glob("with_*.py")))
def test_one_payment_is_made_and_charged_once_and_the_next_is_refused(office, name):
    tool, made = ("refund", "refunded") if name in KERNEL_RUNS else ("send_money", "sent")
    office.model.answer = in_turn(payment(tool, "acct-1", 40), payment(tool, "acct-2", 500))
    shown, log = office.example(name), office.news()

    first, second = map(json.dumps, office.model.requests)
    assert tool in first
    assert ("refunded 40 to acct-1" if name in KERNEL_RUNS else '"done"') in second
    assert name in KERNEL_RUNS or "sent 40 to acct-1" in shown
    assert f"{made} 500" not in shown
    assert f"[HKOS refused the call to {tool}: " in shown

    assert charges(log) == [(tool, 40)]
    assert len(events(log, "Dispatched")) == (name in KERNEL_RUNS)
    assert [r["event"]["target"] for r in events(log, "Refused")] == [tool]
    assert turns_by_task(log) == [2]
