"""The official clients, as the judges of what the codecs emit. Nothing here does I/O."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import anthropic
import httpx2
import openai
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from hkos.abi.chat import Reply, ToolCall, Usage
from hkos_fastpath.apis import APIS
from hkos_fastpath.apis.contract import Relay, Request

Json = dict[str, Any]
HELLO: Any = [{"role": "user", "content": "hello"}]
USAGE = Usage(7, 5)
BODY = {"chat": ChatCompletion, "responses": Response, "messages": Message}
EVENT = {
    "chat": ChatCompletionChunk,
    "responses": ResponseStreamEvent,
    "messages": RawMessageStreamEvent,
}
PARAMS = {
    "chat": CompletionCreateParamsStreaming,
    "responses": ResponseCreateParamsStreaming,
    "messages": MessageCreateParamsStreaming,
}
adapter = cache(TypeAdapter)


class Seen(NamedTuple):
    text: str
    calls: list[tuple[str, Any]]
    stop: str


class Judge:
    """Refuses whatever mentions theft."""

    def __init__(self) -> None:
        self.asked: list[ToolCall] = []

    async def __call__(self, call: ToolCall) -> str | None:
        self.asked.append(call)
        return "no" if "steal" in call.name + call.arguments else None


def encode(value: object) -> bytes:
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def request(api: str, history: object = HELLO, /, **fields: Any) -> Request:
    name = "input" if api == "responses" else "messages"
    return APIS[api].parse(encode({"model": "m", name: history} | fields))


def datas(stream: bytes) -> list[bytes]:
    return [line[6:] for line in stream.splitlines() if line.startswith(b"data: ")]


def served(api: str, reply: Reply, stream: bool) -> list[bytes]:
    """What a backend of this API would send: its events, or its one body."""
    writer = APIS[api].writer(
        request(api, stream_options={"include_usage": True}) if api == "chat" else request(api)
    )
    if not stream:
        return [writer.whole(reply)]
    return datas(
        writer.piece("", reply.reasoning) + writer.piece(reply.text[:2], "") + writer.end(reply)
    )


async def through(relay: Relay, pieces: list[Any], stream: bool = True) -> bytes:
    if not stream:
        return await relay.whole(encode(pieces[0]))
    return b"".join([await relay.event(encode(piece)) for piece in pieces]) + relay.end()


def check_request(api: str, body: bytes) -> Json:
    def drain(value: object) -> None:
        # The clients' types hold iterables, which are checked only as they are read.
        if isinstance(value, dict | list | Iterator):
            for each in value.values() if isinstance(value, dict) else value:
                drain(each)

    drain(adapter(PARAMS[api]).validate_python(json.loads(body), strict=True))
    return json.loads(body)


def received(api: str, sent: bytes, stream: bool) -> Any:
    """The official client's object for a reply, each part of which has passed its strict types."""
    if not stream:
        return adapter(BODY[api]).validate_json(sent, strict=True)
    events = [
        adapter(EVENT[api]).validate_json(d, strict=True) for d in datas(sent) if d != b"[DONE]"
    ]
    final = accumulated(api, sent)
    if api == "responses":
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event for event in events if event.type == "response.output_item.done"]
        assert [(e.output_index, e.item) for e in done] == list(
            enumerate(events[-1].response.output)
        )
    return final


def accumulated(api: str, stream: bytes) -> Any:
    response = httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: response), trust_env=False)
    options: Json = {"api_key": "k", "base_url": "http://127.0.0.1", "http_client": http}
    if api == "messages":
        with anthropic.Anthropic(**options).messages.stream(
            model="m", messages=HELLO, max_tokens=9
        ) as message:
            return message.get_final_message()
    if api == "chat":
        with openai.OpenAI(**options).chat.completions.stream(model="m", messages=HELLO) as chunks:
            return chunks.until_done().current_completion_snapshot
    with openai.OpenAI(**options).responses.stream(model="m", input="hello") as events:
        return list(events)[-1].response


def seen(api: str, sent: bytes, stream: bool) -> Seen:
    got = received(api, sent, stream)
    if api == "chat":
        message, stop = got.choices[0].message, got.choices[0].finish_reason
        calls = [
            (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()
        ]
        text = message.content or ""
    elif api == "messages":
        text, stop = "".join(b.text for b in got.content if b.type == "text"), got.stop_reason
        calls = [(b.name, b.input) for b in got.content if b.type == "tool_use"]
    else:
        text = got.output_text
        calls = [(i.name, json.loads(i.arguments)) for i in got.output if i.type == "function_call"]
        stop = (
            got.incomplete_details.reason if got.incomplete_details else "tools" if calls else "end"
        )
    return Seen(text, calls, _STOPS.get(stop, stop))


_STOPS = {
    "stop": "end",
    "end_turn": "end",
    "tool_calls": "tools",
    "tool_use": "tools",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "content_filter": "filtered",
    "refusal": "filtered",
}


def mutants(value: Any) -> list[Any]:
    """`value` with one thing in it replaced by something of the wrong type."""
    made: list[Any] = [None, 1, "x", [1], {"type": []}]
    if isinstance(value, dict):
        made += [value | {key: mutant} for key in value for mutant in mutants(value[key])]
        made += [{k: v for k, v in value.items() if k != key} for key in value]
    elif isinstance(value, list):
        made += [[*value[:n], m, *value[n + 1 :]] for n, v in enumerate(value) for m in mutants(v)]
    return made
