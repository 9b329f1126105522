"""What no scripted server shows: counts far above the estimate, and the limit on memory."""

import json
from types import SimpleNamespace

import pytest

from hkos.abi import core
from hkos.abi.chat import Reply, ToolCall, Usage
from hkos_fastpath.apis.paging.chat import Chat
from hkos_fastpath.gate.paging import memos
from hkos_fastpath.gate.paging.window import Window
from hkos_fastpath.gate.table import Table
from hkos_policies.schema import Config

BUDGET = 4000


def calling(name, **arguments):
    return Reply("", [ToolCall(name, name, json.dumps(arguments))], "tools", Usage(0, 0)).message


HISTORY = [
    {"role": "user", "content": "Read."},
    calling("read"),
    {"role": "tool", "tool_call_id": "read", "content": "7" * 50_000},
]


def window(history, kept, id="one"):
    task = SimpleNamespace(agent="paged", id=id, context_tokens=BUDGET)
    entered = SimpleNamespace(task=task, author=task, resource="m")
    return Window(entered, Chat(), history, "page_in", kept, Config())


def estimate(items):
    return len(json.dumps(items)) // 3


async def count(items):
    return estimate(items) + 2 * json.dumps(items).count("7")


async def paged_in(kept):
    shown = window(HISTORY, kept)
    await shown.fit(estimate, count)
    shown.keep([calling("page_in", handle="r1", start=0, end=40_000)], False, [])
    items = await shown.fit(estimate, count)
    shown.keep([{"role": "assistant", "content": "So."}], True, [])
    return items


async def test_a_page_that_counts_for_more_than_its_estimate_is_made_smaller():
    items = await paged_in(memos.Memos())
    assert await count(items) <= BUDGET
    assert items[-1]["tool_call_id"] == "page_in"
    assert "7" * 100 in items[-1]["content"]


async def hidden(kept, id="one"):
    later = [*HISTORY, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
    return len(await window(later, kept, id).fit(estimate, count)) - len(later)


async def test_a_memo_is_for_one_task_and_may_be_dropped(monkeypatch):
    await paged_in(kept := memos.Memos())
    assert (await hidden(kept), await hidden(kept, "another")) == (2, 0)
    monkeypatch.setattr(memos, "BYTES_PER_AGENT", 100)
    assert await hidden(kept) == 0


@pytest.mark.parametrize(
    ("push", "stays"),
    [
        (core.Push({"one": None}), False),
        (core.Push({}, stale=["~one/*"]), False),
        (core.Push({}, stale=["shop/address"]), False),
        (core.Push({"another": None}, stale=["~another/*"]), True),
    ],
)
async def test_a_memo_goes_when_its_task_ends_or_is_erased(push, stays):
    served = {}
    table = Table(SimpleNamespace(serve=lambda calls, to: served.update(calls)), print)
    await paged_in(kept := memos.Memos().following(table))
    await served[core.Push](push)
    assert bool(await hidden(kept)) == stays


async def test_an_idle_memo_goes_with_no_further_request(monkeypatch):
    await paged_in(kept := memos.Memos())
    with monkeypatch.context() as patched:
        patched.setattr(memos, "IDLE_S", 0)
        kept.following(SimpleNamespace(followers=[], on_stale=[]))
    assert await hidden(kept) == 0
