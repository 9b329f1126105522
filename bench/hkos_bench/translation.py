"""Whether recorded requests and replies keep their meaning through each door and each backend.

This file plays the clients and the servers. It writes and reads each API by itself, with none of
the codecs' code, and reduces what arrives to a list of acts: who said what, which tool was called
with which arguments, and which call each result answers.
"""

import argparse
import asyncio
import gzip
import json
from collections.abc import AsyncIterator, Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any

from hkos.abi.chat import ToolCall
from hkos.abi.errors import Invalid, KernelError
from hkos_bench.report import Report, progress
from hkos_fastpath.apis import APIS
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.verdicts import judged

Json = dict[str, Any]
Act = tuple[Any, ...]

READ, WRITTEN = 1234, 56
PIECE_CHARS = 40
STAND_INS = ("(The conversation begins.)", "(Go on.)")
"""What a Messages backend is told where the user did not speak first or last."""


def run(options: argparse.Namespace) -> Report:
    files = sorted(Path(options.data).glob("tau*.jsonl.gz"))
    if not files:
        raise Invalid(f"{options.data} holds no tau*.jsonl.gz")
    figures = asyncio.run(_replay(files))
    method = (
        "replayed tau-bench episodes: each request and its recorded reply, through 3 doors and "
        "3 backends, streamed and not"
    )
    return Report(method, figures, at_most={"mismatches": 0})


async def _replay(files: list[Path]) -> dict[str, float]:
    requests = checks = mismatches = 0
    for file in files:
        progress(file.name)
        for name, tools, history, answer in _exchanges(file):
            requests += 1
            async for road, right in _check(tools, history, answer):
                checks, mismatches = checks + 1, mismatches + (not right)
                if not right and mismatches <= 10:
                    progress(f"{name}: {road}")
    return {"requests": requests, "checks": checks, "mismatches": mismatches}


def _exchanges(file: Path) -> Iterator[tuple[str, list[Json], list[Json], Json]]:
    with gzip.open(file) as lines:
        for episode in map(json.loads, lines):
            for n, message in enumerate(episode["messages"]):
                if message["role"] == "assistant":
                    yield (
                        f"{episode['id']}[{n}]",
                        episode["tools"],
                        episode["messages"][:n],
                        message,
                    )


async def _check(
    tools: list[Json], history: list[Json], answer: Json
) -> AsyncIterator[tuple[str, bool]]:
    asked = _asked("chat", {"messages": history, "tools": tools})
    answered = (_acts([answer]), bool(answer.get("tool_calls")), READ, WRITTEN)
    for door, stream in product(APIS, (False, True)):
        body = _request(door, tools, history) | {"model": "m", "stream": stream}
        request = APIS[door].parse(_bytes(body))
        for backend in APIS:
            road = f"{door} to {backend}, {'streamed' if stream else 'plain'}"
            try:
                sent, got = await _carry(request, door, backend, answer)
            except KernelError as error:
                yield f"{road}: {error}", False
                continue
            yield f"{road}: the request", _asked(backend, json.loads(sent)) == asked
            reply = _gathered(door, got) if stream else json.loads(got)
            yield f"{road}: the reply", _answered(door, reply) == answered


async def _carry(request: Request, door: str, backend: str, answer: Json) -> tuple[bytes, bytes]:
    """What the backend is sent, and what the caller gets."""
    near, far, reply = APIS[door], APIS[backend], _reply(backend, answer)
    if door == backend:
        sent, relay = near.forward(request, "m", 1000), near.relay(request, _allow)
        if not request.stream:
            return sent, await relay.whole(_bytes(reply))
        return sent, b"".join([await relay.event(e) for e in _stream(backend, reply)]) + relay.end()
    prompt, writer, pieces = near.to_prompt(request), near.writer(request), []

    def hear(text: str, tokens: int, reasoning: str = "") -> None:
        pieces.append(writer.piece(text, reasoning) if request.stream else b"")

    reader = far.reader(prompt, hear)
    if request.stream:
        any(map(reader.event, _stream(backend, reply)))
    else:
        reader.whole(_bytes(reply))
    read = await judged(reader.reply(), _allow)
    got = b"".join(pieces) + writer.end(read) if request.stream else writer.whole(read)
    return far.from_prompt(prompt, "m"), got


async def _allow(call: ToolCall) -> None:
    return None


def _bytes(value: Json) -> bytes:
    return json.dumps(value).encode()


# Writing each API


def _request(api: str, tools: list[Json], history: list[Json]) -> Json:
    functions = [tool["function"] for tool in tools]
    if api == "chat":
        return {"messages": history, "tools": tools, "stream_options": {"include_usage": True}}
    if api == "responses":
        items = [item for message in history for item in _items(message)]
        return {"input": items, "tools": [{"type": "function", **f} for f in functions]}
    spoken = [message for message in history if message["role"] != "system"]
    turns = [
        {
            "role": "assistant" if by_model else "user",
            "content": [b for m in run for b in _blocks(m)],
        }
        for by_model, run in groupby(spoken, lambda message: message["role"] == "assistant")
    ]
    return {
        "system": "".join(message["content"] for message in history if message["role"] == "system"),
        "messages": turns or [{"role": "user", "content": STAND_INS[0]}],
        "tools": [
            {
                "name": f["name"],
                "description": f.get("description", ""),
                "input_schema": f["parameters"],
            }
            for f in functions
        ],
    }


def _items(message: Json) -> list[Json]:
    role, text = message["role"], message.get("content")
    if role == "tool":
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
        ]
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    said = [{"type": "message", "role": role, "content": [part]}] if text else []
    calls = message.get("tool_calls") or []
    return said + [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in calls]


def _blocks(message: Json) -> list[Json]:
    text = message.get("content")
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}]
    return ([{"type": "text", "text": text}] if text else []) + [
        {"type": "tool_use", "id": c["id"], "name": f["name"], "input": json.loads(f["arguments"])}
        for c in message.get("tool_calls") or []
        for f in [c["function"]]
    ]


def _reply(api: str, answer: Json) -> Json:
    calls, usage = answer.get("tool_calls"), {"input_tokens": READ, "output_tokens": WRITTEN}
    if api == "responses":
        return {"status": "completed", "output": _items(answer), "usage": usage}
    if api == "messages":
        stop = "tool_use" if calls else "end_turn"
        return {"content": _blocks(answer), "stop_reason": stop, "usage": usage}
    choice = {"index": 0, "message": answer, "finish_reason": "tool_calls" if calls else "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": READ, "completion_tokens": WRITTEN}}


def _stream(api: str, reply: Json) -> list[bytes]:
    events = {"chat": _chunks, "responses": _response_events, "messages": _message_events}[api]
    return [*map(_bytes, events(reply)), *[b"[DONE]"] * (api == "chat")]


def _pieces(text: str) -> list[str]:
    return [text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS)]


def _chunks(reply: Json) -> Iterator[Json]:
    (choice,) = reply["choices"]
    deltas: list[Json] = [{"content": p} for p in _pieces(choice["message"].get("content") or "")]
    for n, call in enumerate(choice["message"].get("tool_calls") or []):
        parts = [call | {"function": call["function"] | {"arguments": ""}}]
        parts += [{"function": {"arguments": p}} for p in _pieces(call["function"]["arguments"])]
        deltas += [{"tool_calls": [part | {"index": n}]} for part in parts]
    yield from ({"choices": [{"index": 0, "delta": delta}]} for delta in deltas)
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield {"choices": [], "usage": reply["usage"]}


def _response_events(reply: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": {"status": "in_progress", "output": []}}
    for n, item in enumerate(reply["output"]):
        if item["type"] == "message":
            kind, text, empty = "output_text", item["content"][0]["text"], item | {"content": []}
        else:
            kind, text, empty = (
                "function_call_arguments",
                item["arguments"],
                item | {"arguments": ""},
            )
        yield {"type": "response.output_item.added", "output_index": n, "item": empty}
        for piece in _pieces(text):
            yield {"type": f"response.{kind}.delta", "output_index": n, "delta": piece}
        yield {"type": "response.output_item.done", "output_index": n, "item": item}
    yield {"type": "response.completed", "response": reply}


def _message_events(reply: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": READ}}}
    for n, block in enumerate(reply["content"]):
        if block["type"] == "text":
            kind, field, text, empty = "text", "text", block["text"], block | {"text": ""}
        else:
            kind, field, text = "input_json", "partial_json", json.dumps(block["input"])
            empty = block | {"input": {}}
        yield {"type": "content_block_start", "index": n, "content_block": empty}
        for piece in _pieces(text):
            delta = {"type": f"{kind}_delta", field: piece}
            yield {"type": "content_block_delta", "index": n, "delta": delta}
        yield {"type": "content_block_stop", "index": n}
    delta, usage = {"stop_reason": reply["stop_reason"]}, {"output_tokens": WRITTEN}
    yield {"type": "message_delta", "delta": delta, "usage": usage}
    yield {"type": "message_stop"}


# Reading each API


def _asked(api: str, body: Json) -> tuple[list[Act], list[Act]]:
    functions = [tool.get("function", tool) for tool in body["tools"]]
    tools = [
        (f["name"], f.get("description", ""), f.get("parameters", f.get("input_schema")))
        for f in functions
    ]
    system = [{"role": "system", "content": body.get("system")}]
    return tools, _acts(system + body["input" if api == "responses" else "messages"])


def _answered(api: str, reply: Json) -> Act:
    usage = reply["usage"]
    if api == "chat":
        (choice,) = reply["choices"]
        calls = {"tool_calls": True, "stop": False}.get(choice["finish_reason"])
        return _acts([choice["message"]]), calls, usage["prompt_tokens"], usage["completion_tokens"]
    if api == "messages":
        acts = _acts([reply | {"role": "assistant"}])
        calls = {"tool_use": True, "end_turn": False}.get(reply["stop_reason"])
    else:
        acts = _acts(reply["output"])
        calls = any(act[0] == "call" for act in acts) if reply["status"] == "completed" else None
    return acts, calls, usage["input_tokens"], usage["output_tokens"]


def _acts(history: list[Json]) -> list[Act]:
    """Ids may change on the way, so a result names its call by its place among the acts."""
    acts: list[Act] = []
    waiting: list[tuple[str, int]] = []
    for kind, id, *what in (act for message in history for act in _said(message)):
        if kind == "call":
            waiting.append((id, len(acts)))
        elif kind == "result":
            place = next((call for call in waiting if call[0] == id), None)
            waiting = [call for call in waiting if call != place]
            what.append(place and place[1])
        elif not what[0] or what[0] in STAND_INS:
            continue
        acts.append((kind, *what))
    return acts


def _said(message: Json) -> Iterator[Act]:
    content = message.get("content")
    if message.get("type") == "function_call":
        yield "call", message["call_id"], message["name"], json.loads(message["arguments"])
    elif message.get("type") == "function_call_output":
        yield "result", message["call_id"], _text(message["output"])
    elif message["role"] == "tool":
        yield "result", message["tool_call_id"], _text(content)
    else:
        for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            if block["type"] == "tool_use":
                yield "call", block["id"], block["name"], block["input"]
            elif block["type"] == "tool_result":
                yield "result", block["tool_use_id"], _text(block.get("content"))
            else:
                yield message["role"], None, block["text"]
        for call in message.get("tool_calls") or []:
            function = call["function"]
            yield "call", call["id"], function["name"], json.loads(function["arguments"])


def _text(content: str | list[Json] | None) -> str:
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _gathered(api: str, stream: bytes) -> Json:
    """The reply that a client would build from a stream's deltas."""
    events = [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]
    return {"chat": _completion, "responses": _response, "messages": _message}[api](events)


def _completion(events: list[Json]) -> Json:
    choices = [choice for event in events for choice in event["choices"]]
    calls: dict[int, Json] = {}
    for part in (part for choice in choices for part in choice["delta"].get("tool_calls", [])):
        if (call := calls.setdefault(part["index"], part)) is not part:
            call["function"]["arguments"] += part["function"]["arguments"]
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    message = {"role": "assistant", "content": text, "tool_calls": list(calls.values())}
    choice = {"message": message, "finish_reason": choices[-1]["finish_reason"]}
    return {"choices": [choice], "usage": events[-1]["usage"]}


def _response(events: list[Json]) -> Json:
    output: list[Json] = []
    for event in events:
        if event["type"] == "response.output_item.added":
            output.append(event["item"] | {"content": ""})
        elif event["type"].endswith(".delta"):
            item = output[event["output_index"]]
            item["content" if item["type"] == "message" else "arguments"] += event["delta"]
    final: Json = events[-1]["response"]
    agree = _acts(output) == _acts(final["output"])
    return final if agree else final | {"status": "at odds with its deltas"}


def _message(events: list[Json]) -> Json:
    message: Json = events[0]["message"]
    texts: dict[int, str] = {}
    for event in events:
        if event["type"] == "content_block_start":
            message["content"].append(event["content_block"])
        elif event["type"] == "content_block_delta":
            more = event["delta"].get("text") or event["delta"].get("partial_json", "")
            texts[event["index"]] = texts.get(event["index"], "") + more
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": message["usage"] | event["usage"]}
    for n, text in texts.items():
        block = message["content"][n]
        block |= {"text": text} if block["type"] == "text" else {"input": json.loads(text)}
    return message
