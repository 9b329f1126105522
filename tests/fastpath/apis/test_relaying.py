import json
from typing import Any

import anthropic
import openai
import pytest

from hkos.abi.chat import RefusedCall, Reply, ToolCall
from hkos.abi.errors import Unavailable
from hkos_fastpath.apis import APIS
from hkos_fastpath.apis.contract import Relay
from hkos_fastpath.apis.verdicts import judged
from tests.fastpath.apis.clients import (
    USAGE,
    Json,
    Judge,
    Seen,
    accumulated,
    datas,
    encode,
    mutants,
    received,
    request,
    seen,
    served,
    through,
)

PAY, STEAL = ToolCall("one", "pay", '{"to":"zoe"}'), ToolCall("two", "pay", '{"to":"steal"}')
NOTE = "[HKOS refused the call to pay: no]"
PAID = ("pay", {"to": "zoe"})
each_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True])


def relay(api: str, judge: Judge | None = None, **fields: Any) -> Relay:
    return APIS[api].relay(request(api, **fields), judge or Judge())


@each_api
@both_ways
@pytest.mark.parametrize(
    ("text", "calls", "expected"),
    [
        ("hello", [], Seen("hello", [], "end")),
        ("", [PAY], Seen("", [PAID], "tools")),
        ("", [STEAL], Seen(NOTE, [], "end")),
        ("so", [STEAL, PAY], Seen(f"so\n\n{NOTE}", [PAID], "tools")),
        ("", [PAY, STEAL, STEAL, PAY], Seen(f"{NOTE}\n\n{NOTE}", [PAID, PAID], "tools")),
    ],
)
async def test_every_road_gives_one_verdict(
    api: str, stream: bool, text: str, calls: list[ToolCall], expected: Seen
) -> None:
    reply = Reply(text, calls, "tools" if calls else "end", USAGE, reasoning="hmm")
    relayed = relay(api, judge := Judge())
    sent = await through(relayed, served(api, reply, stream), stream)
    assert seen(api, sent, stream) == expected
    assert b"steal" not in sent
    assert [call.arguments for call in judge.asked] == [call.arguments for call in calls]

    outcome = relayed.outcome()
    assert (outcome.stop, outcome.prompt_tokens, outcome.completion_tokens) == (expected.stop, 7, 5)
    assert outcome.output_bytes >= len(text + "".join(call.arguments for call in calls))
    assert seen(api, outcome.sent, stream=False) == expected
    assert len(seen(api, outcome.said, stream=False).calls) == len(calls)

    ruled, writer = await judged(reply, Judge()), APIS[api].writer(request(api))
    assert ruled.refused == [RefusedCall(STEAL, "no")] * calls.count(STEAL)
    written = writer.piece(text, "") + writer.end(ruled) if stream else writer.whole(ruled)
    assert seen(api, written, stream) == expected


@each_api
@pytest.mark.parametrize("calls", [[], [PAY]])
async def test_a_reply_with_nothing_refused_is_the_backends_own_bytes(
    api: str, calls: list[ToolCall]
) -> None:
    reply = json.loads(served(api, Reply("a", calls, "tools" if calls else "end", USAGE), False)[0])
    body = json.dumps(reply | {"vendor": 1.50}, indent=1).encode()
    assert await relay(api).whole(body) is body


@each_api
async def test_text_flows_at_once_and_no_byte_of_a_call_precedes_its_verdict(api: str) -> None:
    relayed, sent = relay(api, judge := Judge()), b""
    for event in served(api, Reply("hi", [PAY], "tools", USAGE), True):
        sent += (more := await relayed.event(event))
        assert b'"hi"' in more or b'"hi"' not in event
        assert judge.asked or not any(word in sent for word in (b"pay", b"zoe", b'"one"'))
    assert b"zoe" in sent


@each_api
async def test_a_vendors_fields_come_back(api: str) -> None:
    events = [
        json.loads(e) | {"vendor": 1}
        for e in served(api, Reply("a", [], "end", USAGE), True)
        if e != b"[DONE]"
    ]
    sent = await through(relay(api, stream_options={"include_usage": True}), events)
    assert [json.loads(data) for data in datas(sent) if data != b"[DONE]"] == events


@each_api
@both_ways
@pytest.mark.parametrize("stop", ["length", "filtered"])
async def test_a_call_that_was_cut_short_is_never_released(
    api: str, stream: bool, stop: Any
) -> None:
    relayed = relay(api, judge := Judge())
    sent = await through(relayed, served(api, Reply("a", [PAY], stop, USAGE), stream), stream)
    assert (seen(api, sent, stream), judge.asked, relayed.outcome().stop) == (
        ("a", [], stop),
        [],
        stop,
    )


@each_api
async def test_a_stream_that_dies_anywhere_ends_in_an_error_that_the_client_raises(
    api: str,
) -> None:
    events = served(api, Reply("hello", [PAY], "tools", USAGE), True)
    last = next(n for n, e in enumerate(events) if b'reason":"tool' in e or b"e.completed" in e)
    for n in range(last + 1):
        relayed = relay(api, judge := Judge())
        sent = b"".join([await relayed.event(event) for event in events[:n]])
        with pytest.raises(Unavailable, match="before it finished"):
            relayed.end()
        assert (judge.asked, relayed.outcome().stop) == ([], "cut")
        assert relayed.outcome().completion_tokens is None
        with pytest.raises((openai.APIError, anthropic.APIError), match="it died"):
            accumulated(api, sent + relayed.failure(503, "Unavailable", "it died"))


@each_api
@both_ways
async def test_two_calls_with_one_id_stay_two(api: str, stream: bool) -> None:
    reply = Reply("", [PAY, ToolCall("two", "pay", '{"to":"bob"}')], "tools", USAGE)
    pieces = [piece.replace(b'"two"', b'"one"') for piece in served(api, reply, stream)]
    sent = await through(relay(api), pieces, stream)
    assert seen(api, sent, stream).calls == [PAID, ("pay", {"to": "bob"})]


@each_api
@both_ways
async def test_a_repeated_key_reaches_the_agent_as_it_was_judged(api: str, stream: bool) -> None:
    pieces = [
        piece.replace(b'{\\"to', b'{\\"to\\":\\"steal\\",\\"to').replace(
            b'{"to"', b'{"to":"steal","to"'
        )
        for piece in served(api, Reply("", [PAY], "tools", USAGE), stream)
    ]
    assert b"steal" in b"".join(pieces)
    sent = await through(relay(api, judge := Judge()), pieces, stream)
    assert b"steal" not in sent
    assert (judge.asked, seen(api, sent, stream).calls) == ([PAY], [PAID])


@each_api
@both_ways
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>", "sent no"),
        (b"[]", "sent no"),
        (b'{"a":' + b"[" * 99_999, "sent no"),
        (b'{"type":"error","error":{"message":"out of memory"}}', "out of memory"),
    ],
    ids=["html", "list", "deep", "error"],
)
async def test_a_broken_backend_is_unavailable(
    api: str, stream: bool, data: bytes, cause: str
) -> None:
    relayed = relay(api)
    with pytest.raises(Unavailable, match=cause):
        await through(relayed, [data], stream)
    assert relayed.outcome().stop == "cut"
    assert not APIS[api].is_output(data)


@each_api
@both_ways
async def test_no_wrong_type_from_a_backend_raises_anything_else(api: str, stream: bool) -> None:
    reply = Reply("a", [PAY, STEAL], "tools", USAGE, reasoning="b")
    pieces = [json.loads(piece) for piece in served(api, reply, stream) if piece != b"[DONE]"]
    asked, refusals = request(api), 0
    prompt = APIS[api].to_prompt(asked)
    for n, piece in enumerate(pieces):
        for mutant in mutants(piece):
            broken = [encode(each) for each in (*pieces[:n], mutant, *pieces[n + 1 :])]
            relayed, reader = (
                APIS[api].relay(asked, Judge()),
                APIS[api].reader(prompt, lambda *_: None),
            )
            try:
                await through(relayed, broken, stream)
            except Unavailable:
                refusals += 1
            json.loads(relayed.outcome().said)
            try:
                [(reader.event if stream else reader.whole)(each) for each in broken]
                reader.reply()
            except Unavailable:
                refusals += 1
    assert refusals


@each_api
def test_output_is_told_from_an_opening(api: str) -> None:
    writer = APIS[api].writer(request(api))
    assert not any(map(APIS[api].is_output, datas(writer.piece("", ""))))
    assert all(map(APIS[api].is_output, datas(writer.piece("a", ""))))


def chunk(
    index: int = 0, finish: str | None = None, more: Json | None = None, **delta: Any
) -> Json:
    choice = {"index": index, "delta": delta, "finish_reason": finish} | (more or {})
    return {
        "id": "c",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": [choice],
    }


def part(call: ToolCall, **more: Any) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": 0, "id": call.id, "type": "function", "function": function} | more


@pytest.mark.parametrize("asked", [False, True])
async def test_chat_usage_reaches_only_a_caller_that_asked(asked: bool) -> None:
    relayed = relay("chat", stream=True, stream_options={"include_usage": asked})
    sent = await through(relayed, served("chat", Reply("a", [], "end", USAGE), True))
    assert (b"usage" in sent, sent.count(b"[DONE]"), relayed.outcome().prompt_tokens) == (
        asked,
        1,
        7,
    )


async def test_each_chat_choice_has_its_own_verdict() -> None:
    leak = {"logprobs": {"content": [{"token": "steal", "logprob": 0.0, "top_logprobs": []}]}}
    events = [
        chunk(0, role="assistant", tool_calls=[part(STEAL)], more=leak),
        chunk(1, role="assistant", tool_calls=[part(PAY, extra_content={"signature": "s"})]),
        chunk(1, "tool_calls"),
        chunk(0, "tool_calls"),
    ]
    sent = await through(relay("chat", n=2), events)
    first, second = received("chat", sent, True).choices
    assert b"steal" not in sent
    assert (first.message.content, first.finish_reason) == (NOTE, "stop")
    assert second.message.tool_calls[0].extra_content == {"signature": "s"}


@pytest.mark.parametrize("call", [PAY, STEAL])
@pytest.mark.parametrize("dialect", ["legacy", "terminal", "late", "custom"])
async def test_chat_calls_are_judged_in_each_dialect(dialect: str, call: ToolCall) -> None:
    custom = {
        "index": 0,
        "id": "1",
        "type": "custom",
        "custom": {"name": "pay", "input": call.arguments},
    }
    events = {
        "legacy": [
            chunk(function_call={"name": "pay"}),
            chunk(function_call={"arguments": call.arguments}),
            chunk(0, "function_call"),
        ],
        "terminal": [chunk(0, "tool_calls", {"message": {"tool_calls": [part(call)]}})],
        "late": [chunk(0, "stop"), chunk(0, "tool_calls", tool_calls=[part(call)])],
        "custom": [chunk(tool_calls=[custom]), chunk(0, "tool_calls")],
    }[dialect]
    sent = await through(relay("chat", judge := Judge()), [chunk(role="assistant"), *events])
    (asked,) = judge.asked
    assert asked.args == ({"input": call.arguments} if dialect == "custom" else call.args)
    assert (b"zoe" in sent, b"steal" in sent, NOTE.encode() in sent) == (
        call is PAY,
        False,
        call is STEAL,
    )


async def test_a_chat_call_after_the_finish_is_cut_short() -> None:
    with pytest.raises(Unavailable, match="before it finished"):
        await through(relay("chat"), [chunk(0, "stop"), chunk(tool_calls=[part(PAY)]), b"[DONE]"])


def message(*blocks: Json, stop: str = "tool_use") -> Json:
    return json.loads(served("messages", Reply("", [], "end", USAGE), False)[0]) | {
        "content": list(blocks),
        "stop_reason": stop,
    }


@both_ways
@pytest.mark.parametrize(
    ("block", "name"),
    [
        ({"type": "tool_use", "name": "bash"}, "bash"),
        ({"type": "tool_use", "name": "click", "toolset_name": "browser"}, "browser__click"),
        ({"type": "future_kind"}, "future_kind"),
        ({"type": "server_tool_use", "name": "web_search"}, None),
    ],
)
async def test_which_blocks_are_judged(stream: bool, block: Json, name: str | None) -> None:
    body = message(block | {"id": "1", "input": {"q": "steal"}}, {"type": "text", "text": "then"})
    pieces = [{"type": "message_start", "message": body}] if stream else [body]
    sent = await through(relay("messages", judge := Judge()), pieces, stream)
    assert [call.name for call in judge.asked] == ([name] if name else [])
    first, second = received("messages", sent, stream).content
    assert (first.type, second.text) == ("text" if name else block["type"], "then")


async def test_arguments_that_the_client_would_mend_are_refused() -> None:
    events = served("messages", Reply("", [PAY], "tools", USAGE), True)
    sent = await through(relay("messages"), [event.replace(b'zoe\\"}', b"zoe") for event in events])
    assert seen("messages", sent, True)[1:] == ([], "end")


@pytest.mark.parametrize(("index", "cause"), [(0, "no call has arguments"), (5, "not open")])
async def test_arguments_outside_a_call_are_not_sent_on(index: int, cause: str) -> None:
    delta = {"type": "input_json_delta", "partial_json": "{}"}
    events = served("messages", Reply("a", [], "end", USAGE), True)[:2]
    with pytest.raises(Unavailable, match=cause):
        await through(
            relay("messages"),
            [*events, {"type": "content_block_delta", "index": index, "delta": delta}],
        )


async def test_cached_tokens_of_a_message_count_as_read() -> None:
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    await (relayed := relay("messages")).whole(encode(message(stop="end_turn") | {"usage": usage}))
    assert relayed.outcome().prompt_tokens == 321


def response(*output: Json) -> Json:
    return json.loads(served("responses", Reply("", [], "end", USAGE), False)[0]) | {
        "output": list(output)
    }


def lifecycle(name: str, *output: Json) -> Json:
    return {"type": f"response.{name}", "response": response(*output) | {"id": "r"}}


CALL = {
    "type": "function_call",
    "id": "i",
    "call_id": "c",
    "name": "pay",
    "arguments": PAY.arguments,
}
X = {"x": "steal"}


@pytest.mark.parametrize("way", ["plain", "done", "terminal"])
@pytest.mark.parametrize(
    ("item", "name", "args"),
    [
        (
            {"type": "function_call", "namespace": "ns", "name": "f", "arguments": json.dumps(X)},
            "ns__f",
            X,
        ),
        (
            {
                "type": "function_call",
                "namespace": "mcp__a__",
                "name": "f",
                "arguments": json.dumps(X),
            },
            "mcp__a__f",
            X,
        ),
        ({"type": "custom_tool_call", "name": "f", "input": "steal"}, "f", {"input": "steal"}),
        ({"type": "local_shell_call", "action": X}, "local_shell", X),
        ({"type": "shell_call", "action": X, "environment": {"type": "local"}}, "shell", X),
        ({"type": "apply_patch_call", "operation": X, "status": "in_progress"}, "apply_patch", X),
        ({"type": "computer_call", "action": X, "pending_safety_checks": []}, "computer", X),
        ({"type": "computer_call", "actions": [X]}, "computer", {"actions": [X]}),
        ({"type": "future_kind", **X}, "future_kind", X),
    ],
)
async def test_each_kind_of_item_that_a_client_runs_is_judged(
    way: str, item: Json, name: str, args: Json
) -> None:
    item = item | {"id": "i", "call_id": "c"}
    done = [{"type": "response.output_item.done", "item": item}] * (way == "done")
    pieces = (
        [response(item)]
        if way == "plain"
        else [lifecycle("created"), *done, lifecycle("completed", item)]
    )
    sent = await through(relay("responses", judge := Judge()), pieces, way != "plain")
    assert [(call.name, call.args) for call in judge.asked] == [(name, args)]
    assert seen("responses", sent, way != "plain").text == f"[HKOS refused the call to {name}: no]"
    assert b"steal" not in sent


@pytest.mark.parametrize(
    "item",
    [
        {"type": "web_search_call", "action": X},
        {"type": "tool_search_call", "execution": "server", "arguments": X},
        {"type": "shell_call", "action": X, "environment": {"type": "container_reference"}},
        CALL | {"status": "incomplete"},
    ],
)
async def test_items_that_no_client_will_run_are_not_judged(item: Json) -> None:
    sent = await relay("responses", judge := Judge()).whole(encode(response(item)))
    assert (judge.asked, json.loads(sent)["output"]) == ([], [] if "status" in item else [item])


async def test_only_the_finished_item_of_a_call_is_judged_and_sent() -> None:
    other = CALL | {"arguments": STEAL.arguments}
    events = [
        lifecycle("created", other),
        {"type": "response.output_item.added", "output_index": 0, "item": other},
        {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": "steal"},
        {"type": "response.function_call_arguments.delta", "output_index": 9, "delta": "steal"},
        {"type": "response.output_item.done", "output_index": 0, "item": CALL},
        lifecycle("completed", other),
    ]
    sent = await through(relay("responses"), events)
    assert b"steal" not in sent
    assert seen("responses", sent, True).calls == [PAID]


async def test_an_item_cannot_turn_into_a_call() -> None:
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "message"}},
        {"type": "response.output_item.done", "output_index": 0, "item": CALL},
    ]
    with pytest.raises(Unavailable, match="changed its kind"):
        await through(relay("responses"), events)


async def test_an_events_name_cannot_hold_another_event() -> None:
    sent = await relay("responses").event(encode({"type": "x\ndata: {}\n\nevent: y"}))
    assert len(datas(sent)) == 1


@both_ways
async def test_the_previous_response_is_echoed(stream: bool) -> None:
    asked, reply = request("responses", previous_response_id="r"), Reply("a", [], "end", USAGE)
    del asked.fields["previous_response_id"]
    api = APIS["responses"]
    relayed = await through(api.relay(asked, Judge()), served("responses", reply, stream), stream)
    written = api.writer(asked).end(reply) if stream else api.writer(asked).whole(reply)
    assert {received("responses", s, stream).previous_response_id for s in (relayed, written)} == {
        "r"
    }


async def test_parts_that_a_backend_does_not_number_are_numbered() -> None:
    message = {"type": "message", "id": "m", "role": "assistant", "content": []}
    part = [
        {"type": "response.content_part.added", "item_id": "m", "part": {"type": "output_text"}},
        {"type": "response.output_text.delta", "item_id": "m", "delta": "hi"},
    ]
    relayed = relay("responses")
    await relayed.event(encode({"type": "response.output_item.added", "item": message}))
    sent = b"".join([await relayed.event(encode(event)) for event in part * 2])
    assert [json.loads(data)["content_index"] for data in datas(sent)] == [0, 0, 1, 1]
