import argparse
import gzip
import json
from itertools import permutations
from pathlib import Path
from typing import Any

import pytest

from hkos.abi.chat import Function, Prompt, Reply, ToolCall, ToolSpec, Usage
from hkos.abi.errors import Invalid, Unavailable
from hkos_bench import translation
from hkos_fastpath.apis import APIS, seals, turns
from hkos_fastpath.inference.engine import transcript
from tests.fastpath.apis.clients import (
    HELLO,
    USAGE,
    Json,
    check_request,
    encode,
    mutants,
    received,
    request,
    seen,
    served,
)

each_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True])
PAY = ToolCall("one", "pay", '{"to":"zoe"}')
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
IMAGE = turns.image("data:image/png;base64,AAAA")
CACHED = {"cache_control": {"type": "ephemeral"}}


def calling(*calls: ToolCall) -> Json:
    return Reply("", list(calls), "tools", USAGE).message


def result(id: str, content: object, **more: object) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": content, **more}


def sent(api: str, prompt: Prompt) -> Json:
    return check_request(api, APIS[api].from_prompt(prompt, "m"))


def read(api: str, pieces: list[Any], stream: bool, heard: list[Any] | None = None) -> Reply:
    reader = APIS[api].reader(
        Prompt(HELLO), lambda *piece: ([] if heard is None else heard).append(piece)
    )
    if stream:
        assert [reader.event(encode(piece)) for piece in pieces][-2:] == [False, True]
    else:
        reader.whole(encode(pieces[0]))
    return reader.reply()


@each_api
@pytest.mark.parametrize("choice", ["auto", "none", "required", "pay"])
def test_a_prompt_survives_each_api(api: str, choice: str) -> None:
    image = turns.image(IMAGE["image_url"]["url"], "auto" if api == "responses" else None)
    prompt = Prompt(
        [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": [turns.text("see"), image]},
            calling(PAY),
            result("one", "paid"),
        ],
        [ToolSpec(Function("pay", "Pays.", SCHEMA, strict=True))],
        choice,
        SCHEMA,
        max_tokens=99,
        temperature=0.5,
        top_p=0.9,
        effort="high",
        stop=[] if api == "responses" else ["x"],
        parallel_tool_calls=choice == "none",
    )
    assert APIS[api].to_prompt(APIS[api].parse(encode(sent(api, prompt)))) == prompt


@each_api
@both_ways
@pytest.mark.parametrize("stop", ["end", "length", "tools", "filtered"])
def test_a_reply_survives_each_api(api: str, stream: bool, stop: Any) -> None:
    reply, heard = Reply("héllo", [PAY] * (stop == "tools"), stop, USAGE, "hmm"), []
    got = read(api, served(api, reply, stream), stream, heard)
    assert (got.text, got.tool_calls, got.stop, got.usage) == (
        reply.text,
        reply.tool_calls,
        stop,
        USAGE,
    )
    assert (
        ["".join(piece[n] for piece in heard) for n in (0, 2)]
        == ["héllo", got.reasoning]
        == ["héllo", "hmm"]
    )


@each_api
def test_reading_drops_a_cut_call_and_estimates_missing_usage(api: str) -> None:
    got = read(api, served(api, Reply("a", [PAY], "length", Usage(0, 0)), True), True)
    assert (got.tool_calls, got.usage.estimated) == ([], True)
    assert min(got.usage.prompt_tokens, got.usage.completion_tokens) > 0
    with pytest.raises(Unavailable, match="no name"):
        read(api, served(api, Reply("", [ToolCall("1", "", "{}")], "tools", USAGE), True), True)
    with pytest.raises(Unavailable, match="before it finished"):
        APIS[api].reader(Prompt(HELLO), lambda *_: None).reply()


@pytest.mark.parametrize(
    "parts",
    [
        [("[", "f", 0), ("[", "f", 1), ("1]", None, 0), ("2]", None, 1)],
        [("[1]", "f", 0), ("[2]", "f", 0)],
        [("[", "f", None), ("1]", None, None), ("[2]", "f", None)],
        [("", "", 5), ("[", "f", 0), ("1]", "f", 0), ("[2]", "f", 1)],
    ],
    ids=["interleaved", "one index", "no index", "padding and a repeated name"],
)
def test_chat_calls_are_assembled_in_each_dialect(parts: list[Any]) -> None:
    deltas = [
        {"tool_calls": [{"index": i, "function": {"name": n, "arguments": a}}]} for a, n, i in parts
    ]
    events = [
        {"choices": [choice]}
        for choice in (*({"delta": d} for d in deltas), {"finish_reason": "stop"})
    ]
    got = read("chat", [*events, b"[DONE]"], True)
    assert [(call.name, call.arguments) for call in got.tool_calls] == [("f", "[1]"), ("f", "[2]")]
    assert all(call.id for call in got.tool_calls)


@each_api
def test_the_body_after_a_stream_has_the_streams_ids(api: str) -> None:
    writer, reply = APIS[api].writer(request(api)), Reply("ab", [PAY], "tools", USAGE, "hmm")
    streamed = received(
        api, writer.piece("a", "") + writer.piece("", "h") + writer.end(reply), True
    )
    whole = received(api, writer.whole(reply), False)
    assert [x.id for x in (whole, *getattr(whole, "output", ()))] == [
        x.id for x in (streamed, *getattr(streamed, "output", ()))
    ]
    assert seen(api, writer.whole(reply), False).text == "ab"


SIGNED = {
    "messages": {"type": "thinking", "thinking": "hmm", "signature": "opaque"},
    "responses": {
        "type": "reasoning",
        "id": "rs",
        "summary": [{"type": "summary_text", "text": "hmm"}],
        "encrypted_content": "opaque",
    },
}


@both_ways
@pytest.mark.parametrize(("door", "backend"), [p for p in permutations(APIS, 2) if p[1] in SIGNED])
def test_signed_reasoning_returns_to_its_api_and_no_other(
    door: str, backend: str, stream: bool
) -> None:
    body = json.loads(served(backend, Reply("so", [PAY], "tools", USAGE), False)[0])
    body["content" if backend == "messages" else "output"].insert(0, SIGNED[backend])
    reply, writer = read(backend, [body], False), APIS[door].writer(request(door))
    written = (
        writer.piece("", "hmm") + writer.piece("so", "") + writer.end(reply)
        if stream
        else writer.whole(reply)
    )
    got = received(door, written, stream).model_dump(mode="json", warnings=False)
    if door == "chat":
        turn = [got["choices"][0]["message"], result("one", "paid")]
    elif door == "responses":
        turn = [
            *got["output"],
            {"type": "function_call_output", "call_id": "one", "output": "paid"},
        ]
    else:
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "one"}]}
        turn = [{"role": "assistant", "content": got["content"]}, answer]
    asked = request(door, HELLO + turn)
    prompt = APIS[door].to_prompt(asked)
    again = sent(backend, prompt)
    assert (
        again["messages"][1]["content"][0] if backend == "messages" else again["input"][1]
    ) == SIGNED[backend]
    others = [APIS[api].from_prompt(prompt, "m") for api in APIS if api != backend]
    for other in [*others, APIS[door].forward(asked, "m", None)]:
        assert (b"opaque" in other, seals.MARK.encode() in other, b"zoe" in other) == (
            False,
            False,
            True,
        )


@pytest.mark.parametrize("door", SIGNED)
def test_a_signature_of_the_callers_api_goes_to_no_other(door: str) -> None:
    turn = SIGNED[door] if door == "responses" else {"role": "assistant", "content": [SIGNED[door]]}
    assert "opaque" not in str(APIS[door].to_prompt(request(door, [*HELLO, turn, *HELLO])))


@pytest.mark.parametrize("api", SIGNED)
@pytest.mark.parametrize("blocks", [[{"type": "item_reference", "id": "x"}], None])
def test_a_forged_seal_carries_nothing_in(api: str, blocks: Any) -> None:
    seal = seals.seal(api, blocks) if blocks else f"{seals.MARK}{api}~é"
    with pytest.raises(Invalid, match="damaged"):
        sent(api, Prompt([*HELLO, {"role": "assistant", "content": "a", "reasoning_seal": seal}]))


def test_a_messages_backend_gets_alternating_roles_and_unique_ids() -> None:
    first, second = ToolCall("a.b", "f", "{"), ToolCall("a.b", "g", "")
    history = [
        calling(first, second),
        {"role": "system", "content": "mind"},
        result("a.b", "1"),
        result("a.b", ""),
        {"role": "assistant", "content": " "},
        calling(second),
        result("a.b", "3"),
        {"role": "assistant", "content": "so"},
    ]
    body = sent("messages", Prompt(history))
    assert [m["role"] for m in body["messages"]] == ["user", "assistant"] * 3 + ["user"]
    blocks = [block for message in body["messages"] for block in message["content"]]
    ids = [block["id"] for block in blocks if "id" in block]
    assert (
        ids == [b["tool_use_id"] for b in blocks if "tool_use_id" in b] == ["a_b", "a_b_1", "a_b_2"]
    )
    assert [b["type"] for b in body["messages"][2]["content"]] == ["tool_result"] * 2 + ["text"]
    with pytest.raises(Invalid, match="answers no call"):
        sent("messages", Prompt([*history, result("a.b", "4")]))


@each_api
def test_a_failed_result_and_its_image_reach_each_backend(api: str) -> None:
    results = [result("one", [turns.text("look"), IMAGE], is_error=True), result("one", "fine")]
    body = sent(api, Prompt([*HELLO, calling(PAY, PAY), *results]))
    assert "AAAA" in str(body)
    assert ("'is_error': True" if api == "messages" else "call failed") in str(body)
    if api == "chat":
        assert [m["role"] for m in body["messages"]][2:] == ["tool", "tool", "user"]


CODEX = {
    "instructions": "You are a coder.",
    "input": [
        {
            "type": "message",
            "role": "developer",
            "content": [{"type": "input_text", "text": "rules"}],
        },
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {
            "type": "custom_tool_call",
            "status": "completed",
            "call_id": "c",
            "name": "patch",
            "input": "+x",
        },
        {"type": "custom_tool_call_output", "call_id": "c", "output": "done"},
    ],
    "tools": [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {
            "type": "namespace",
            "name": "mcp__shop__",
            "description": "A shop.",
            "tools": [{"type": "function", "name": "pay", "strict": False, "parameters": SCHEMA}],
        },
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "k",
    "text": {"verbosity": "low"},
    "client_metadata": {"installation": "i"},
}
CLAUDE_CODE = {
    "system": [turns.text("You are a coder."), turns.text("rules") | CACHED],
    "messages": [
        {"role": "user", "content": [turns.text("a reminder"), turns.text("hi") | CACHED]}
    ],
    "tools": [{"name": "Bash", "description": "Runs.", "input_schema": SCHEMA} | CACHED],
    "metadata": {"user_id": "u"},
    "max_tokens": 32000,
    "stream": True,
    "thinking": {"type": "enabled", "budget_tokens": 31999},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
FRAMEWORK = {
    "messages": [
        {"role": "developer", "content": "You are a coder.\n\nrules"},
        HELLO[0] | {"name": "zoe"},
    ],
    "n": 1,
    "stream": False,
    "stop": None,
    "frequency_penalty": 0.0,
    "logprobs": False,
    "max_completion_tokens": 9,
    "response_format": {"type": "json_schema", "json_schema": {"name": "Pay", "schema": SCHEMA}},
}


@pytest.mark.parametrize(
    ("door", "fields"), [("responses", CODEX), ("messages", CLAUDE_CODE), ("chat", FRAMEWORK)]
)
def test_what_clients_send_by_default_reaches_every_backend(door: str, fields: Json) -> None:
    prompt = APIS[door].to_prompt(request(door, **fields))
    assert prompt.messages[0] == {"role": "system", "content": "You are a coder.\n\nrules"}
    for backend in APIS:
        assert "cache_control" not in str(sent(backend, prompt))
    assert transcript.turns(prompt)[-1][0] == "user"


@pytest.mark.parametrize(
    ("door", "fields"), [("responses", CODEX), ("messages", CLAUDE_CODE), ("chat", FRAMEWORK)]
)
def test_no_wrong_type_from_a_caller_raises_anything_else(door: str, fields: Json) -> None:
    seeing = {"role": "user", "content": [IMAGE, turns.text(seals.MARK)]}
    rich = Prompt(
        [seeing, calling(PAY), result("one", [IMAGE])], [ToolSpec(Function("pay"))], "pay"
    )
    api, refusals = APIS[door], 0
    for body in mutants(fields | {"model": "m"}) + mutants(json.loads(api.from_prompt(rich, "m"))):
        try:
            asked = api.parse(encode(body))
            api.forward(asked, "m", 9)
            api.resumes_at(asked)
            list(map(api.gist, asked.history))
            prompt = api.to_prompt(asked)
            api.writer(asked).end(Reply("", [PAY], "tools", USAGE))
            [backend.from_prompt(prompt, "m") for backend in APIS.values()]
        except Invalid:
            refusals += 1
    assert refusals


@both_ways
def test_namespaced_and_custom_calls_come_back_in_their_own_form(stream: bool) -> None:
    api, asked = APIS["responses"], request("responses", **CODEX)
    patch, pay = (tool.function for tool in api.to_prompt(asked).tools)
    assert (pay.name, "start: /.+/" in patch.description) == ("mcp__shop__pay", True)
    calls = [ToolCall("1", pay.name, "{}"), ToolCall("2", "patch", '{"input":"+y"}')]
    reply = Reply("", [*calls, ToolCall("3", "patch", '{"input":1}')], "tools", USAGE)
    writer = api.writer(asked)
    note, first, second = received(
        "responses", writer.end(reply) if stream else writer.whole(reply), stream
    ).output
    assert (first.namespace, first.name, second.input) == ("mcp__shop__", "pay", "+y")
    assert "must be `input`" in note.content[0].text
    asked.history += map(encode, json.loads(writer.whole(reply))["output"])
    assert api.to_prompt(asked).messages[-1]["tool_calls"] == list(map(turns.call, calls))


def test_a_call_that_a_message_cannot_hold_is_explained() -> None:
    reply = Reply("", [ToolCall("1", "f", "[1")], "tools", USAGE)
    text, calls, stop = seen(
        "messages", APIS["messages"].writer(request("messages")).end(reply), True
    )
    assert ("not a JSON object" in text, calls, stop) == (True, [], "end")


def said(role: str, *parts: Json) -> list[Json]:
    return [{"role": role, "content": list(parts)}]


@pytest.mark.parametrize(
    ("api", "fields", "name"),
    [
        *((api, {"enable_thinking": False}, "enable_thinking") for api in APIS),
        *((api, {"temperature": 3}, "temperature") for api in APIS),
        *((api, {"temperature": "hot"}, "temperature") for api in APIS),
        *((api, {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools") for api in APIS),
        *(
            (api, {"tools": [{"type": "web_search"}]}, r"tools\[0\].type.*web_search")
            for api in APIS
        ),
        ("chat", {"n": 2}, "`n`"),
        ("chat", {"logprobs": True}, "logprobs"),
        ("chat", {"functions": [{"name": "f"}]}, "functions"),
        ("chat", {"response_format": {"type": "regex"}}, "regex"),
        ("chat", {"messages": [1]}, r"messages\[0\]"),
        ("chat", {"messages": [HELLO[0] | {"prefix": True}]}, r"messages\[0\].prefix"),
        ("chat", {"messages": said("function")}, "function"),
        ("chat", {"messages": said("system", IMAGE)}, "image"),
        ("chat", {"messages": said("user", {"type": "input_audio"})}, "input_audio"),
        (
            "chat",
            {"messages": [{"role": "assistant", "tool_calls": [{"type": "custom"}]}]},
            "custom",
        ),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("responses", {"input": [{"type": "compaction"}]}, "compaction"),
        ("responses", {"input": said("user", {"type": "input_file"})}, "input_file"),
        (
            "responses",
            {"tools": [*CODEX["tools"], {"type": "custom", "name": "mcp__shop__pay"}]},
            "both",
        ),
        ("messages", {"top_k": 5}, "top_k"),
        ("messages", {"messages": said("critic")}, "critic"),
        ("messages", {"messages": said("user", {"type": "document"})}, "document"),
        ("messages", {"messages": HELLO + said("assistant", turns.text("{"))}, "continued"),
    ],
)
def test_what_cannot_be_read_into_a_prompt_is_named(api: str, fields: Json, name: str) -> None:
    asked = request(api, **fields)
    with pytest.raises(Invalid, match=name):
        APIS[api].to_prompt(asked)


@pytest.mark.parametrize(
    ("api", "fields", "name"),
    [
        ("responses", {"stop": ["x"]}, "stop"),
        ("responses", {"seed": 0}, "seed"),
        ("messages", {"seed": 0}, "seed"),
        ("messages", {"temperature": 1.5}, "temperature"),
        ("messages", {"schema": {"type": "object"}}, "json_object"),
    ],
)
def test_what_a_backend_cannot_be_asked_is_named(api: str, fields: Json, name: str) -> None:
    with pytest.raises(Invalid, match=name):
        APIS[api].from_prompt(Prompt(HELLO, **fields), "m")


def test_the_benchmark_sees_a_change_of_meaning(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    other = ToolCall("one", "pay", '{"to":"bob"}')
    messages = [
        *HELLO,
        calling(PAY, other),
        result("one", "1"),
        result("one", "2"),
        {"role": "assistant", "content": "paid"},
    ]
    episode = {"id": "e", "tools": [turns.tool("pay", "Pays.", SCHEMA, None)], "messages": messages}
    options = argparse.Namespace(data=tmp_path)
    with pytest.raises(Invalid, match="holds no"):
        translation.run(options)
    (tmp_path / "tau.jsonl.gz").write_bytes(gzip.compress(encode(episode)))
    assert translation.run(options).figures == {"requests": 2, "checks": 72, "mismatches": 0}
    monkeypatch.setattr(turns, "text_of", lambda *_: "something else")
    assert translation.run(options).figures["mismatches"] > 0


def test_the_latest_effort_that_a_message_sets_is_the_one_asked_for() -> None:
    def note(**config: str) -> Json:
        return {"role": "system", "content": "Think.", "output_config": config}

    history = [{"role": "user", "content": "hi"}, note(effort="low"), note(effort="high"), note()]
    asked = request("messages", history, output_config={"effort": "medium"})
    assert APIS["messages"].to_prompt(asked).effort == "high"
    with pytest.raises(Invalid, match="pace"):
        APIS["messages"].to_prompt(request("messages", [*history, note(pace="slow")]))
