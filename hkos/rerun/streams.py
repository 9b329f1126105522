"""The log keeps a relayed reply as one body. These are events that could have carried it."""

from collections.abc import Iterator

from msgspec import json

from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.messages import events as messages
from hkos_fastpath.apis.responses import events as responses


def events(api: str, said: bytes) -> Iterator[bytes]:
    """Those of a reply that broke off do not end it."""
    spell_out = {"chat": _chat, "messages": _messages, "responses": _responses}[api]
    return map(json.encode, spell_out(json.decode(said)))


def _chat(body: Json) -> Iterator[Json]:
    head = body | {"object": "chat.completion.chunk", "usage": None}
    for choice in body["choices"]:
        said = dict(choice["message"])
        calls = [call | {"index": n} for n, call in enumerate(said.pop("tool_calls", ()))]
        place = {"index": choice["index"], "finish_reason": None}
        yield head | {"choices": [place | {"delta": said}]}
        if finish := choice["finish_reason"]:
            delta = {"tool_calls": calls} if calls else {}
            yield head | {"choices": [place | {"delta": delta, "finish_reason": finish}]}
    if body["usage"]:
        yield head | {"choices": [], "usage": body["usage"]}


def _messages(body: Json) -> Iterator[Json]:
    if "type" in body:
        yield {"type": "message_start", "message": body | {"content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        played = messages.played(index, block)
        yield from (
            played if body.get("stop_reason") or block is not body["content"][-1] else played[:-1]
        )
    if body.get("stop_reason"):
        yield messages.ending(body)


def _responses(body: Json) -> Iterator[Json]:
    ending, output = f"response.{body.get('status') or 'completed'}", body["output"]
    if "id" not in body:
        return
    begun: Json = body | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(output):
        played = responses.played(index, item)
        yield from played if ending in responses.TERMINAL or item is not output[-1] else played[:-1]
    if ending in responses.TERMINAL:
        yield {"type": ending, "response": body}
