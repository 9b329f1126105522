"""What no scripted server shows: counts far above the estimate, and the limit on memory."""

import json
from types import SimpleNamespace

from hkos.abi.chat import Reply, ToolCall, Usage
from hkos_fastpath.apis.paging.chat import Chat
from hkos_fastpath.gate.paging import memos
from hkos_fastpath.gate.paging.window import Window
from hkos_policies.schema import Config

BUDGET = 4000


def calling(name, **arguments):
    return Reply("", [ToolCall(name, name, json.dumps(arguments))], "tools", Usage(0, 0)).message


HISTORY = [
    {"role": "user", "content": "Read."},
    calling("read"),
    {"role": "tool", "tool_call_id": "read", "content": "7" * 50_000},
]


def window(history, kept, key="one"):
    task = SimpleNamespace(agent="paged", key=key, context_tokens=BUDGET)
    return Window(
        SimpleNamespace(task=task, resource="m"), Chat(), history, "page_in", kept, Config()
    )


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


async def test_a_memo_is_for_one_key_and_may_be_dropped(monkeypatch):
    await paged_in(kept := memos.Memos())
    longer = [
        *HISTORY,
        {"role": "assistant", "content": "So."},
        {"role": "user", "content": "And?"},
    ]

    async def hidden(key):
        return len(await window(longer, kept, key).fit(estimate, count)) - len(longer)

    assert (await hidden("one"), await hidden("another")) == (2, 0)
    monkeypatch.setattr(memos, "BYTES_PER_AGENT", 100)
    assert await hidden("one") == 0
