"""Logs that a healthy kernel seldom writes."""

import asyncio

import pytest
from msgspec import json

from hkos.abi import records as ev
from hkos.abi.errors import OverBudget
from hkos.rerun.player import Player
from hkos.rerun.steps import Call
from hkos.rerun.tape import Tape
from hkos_userland.forensics.repeats import once


def tape(*entries):
    """Each entry is a call's number, the time, an event and its payloads."""
    records, plain = [], {}
    for seq, (call, at_ns, event, payloads) in enumerate(entries, 1):
        plain |= {f"{seq} {name}": json.encode(value) for name, value in payloads.items()}
        sealed = {name: [f"{seq} {name}"] for name in payloads}
        records.append(
            (seq, ev.Record(at_ns, event, f"c-0123456789{call:x}", "t-1", sealed=sealed))
        )
    return Tape(["t-1"], once(records), plain, {})


def lookup(call, at_ns, order):
    return call, at_ns, ev.Invoked("lookup"), {"args": {"order": order}, "result": call}


def test_a_record_that_was_sent_again_is_one_step():
    first, second = lookup(1, 10, "A"), lookup(2, 20, "A")
    steps = tape(first, second, first, second).steps
    assert [(step.seq, step.payload("result")) for step in steps] == [(1, b"1"), (2, b"2")]


def test_steps_are_in_the_order_of_entry_though_hot_records_come_late():
    steps = tape(lookup(16, 20, "B"), lookup(15, 10, "A")).steps
    assert [step.payload("result") for step in steps] == [b"15", b"16"]


async def test_a_refusal_with_no_prompt_goes_to_the_call_that_has_no_step():
    refused = 1, 10, ev.Refused("infer", "default", "OverBudget"), {"reason": "too long"}
    answered = 2, 20, ev.Inferred("default", "end", 1, 1), {"prompt": "short", "reply": {}}
    player = Player(tape(refused, answered))

    def ask(text):
        return player.whole("t-1", Call.to_model("default", "", {"prompt": [json.encode(text)]}))

    short = asyncio.create_task(ask("short"))
    await asyncio.sleep(0)
    with pytest.raises(OverBudget, match="too long"):
        await ask("long")
    assert ((await short).seq, player.divergence()) == (2, None)
