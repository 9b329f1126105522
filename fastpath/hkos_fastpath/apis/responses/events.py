"""The events that stream a response."""

import time

from msgspec import Struct, json

from hkos_fastpath.apis import replies, sse
from hkos_fastpath.apis.decoding import MALFORMED, Json

ADDED, DONE = "response.output_item.added", "response.output_item.done"
TERMINAL = ("response.completed", "response.incomplete", "response.failed")
_WAITING = ("response.created", "response.queued", "response.in_progress", "keepalive", "error")
_STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class _Typed(Struct, frozen=True):
    type: str


_TYPED = json.Decoder(_Typed)


def is_output(data: bytes) -> bool:
    try:
        return _TYPED.decode(data).type not in _WAITING
    except MALFORMED:
        return False


def blank(model: str) -> Json:
    """A response that has only begun."""
    return {
        "id": replies.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


class Sequence:
    """Numbers the events of one stream as they are sent."""

    def __init__(self) -> None:
        self._next = 0

    def frame(self, events: list[Json]) -> bytes:
        first, self._next = self._next, self._next + len(events)
        return sse.named(event | {"sequence_number": n} for n, event in enumerate(events, first))

    def failure(self, response: Json, status: int, code: str, message: str) -> bytes:
        """Some clients heed only `error`, and others only `response.failed`."""
        kind = "server_error" if status >= 500 else "invalid_prompt"
        error = {"code": code, "message": message, "param": None}
        failed = response | {"status": "failed", "error": {"code": kind, "message": message}}
        opening = [] if self._next else [{"type": "response.created", "response": response}]
        # The official client raises only for an event that has a field named `error`.
        alarm = {"type": "error", **error, "error": error}
        return self.frame([*opening, alarm, {"type": "response.failed", "response": failed}])


def _about(name: str, index: int, item: Json, **fields: object) -> Json:
    id = item.get("id") or item.get("call_id")
    return {"type": f"response.{name}", "output_index": index, "item_id": id, **fields}


def _whole(kind: str, index: int, item: Json) -> Json:
    return {"type": kind, "output_index": index, "item": item}


def opening(index: int, item: Json) -> list[Json]:
    """For a message or reasoning with one part."""
    if item["type"] == "message":
        added = _whole(ADDED, index, item | {"status": "in_progress", "content": []})
        part = item["content"][0] | {"text": ""}
        return [added, _about("content_part.added", index, item, content_index=0, part=part)]
    part = item["summary"][0] | {"text": ""}
    added = _whole(ADDED, index, item | {"summary": []})
    return [added, _about("reasoning_summary_part.added", index, item, summary_index=0, part=part)]


def delta(index: int, item: Json, more: str) -> Json:
    if item["type"] == "message":
        return _about("output_text.delta", index, item, content_index=0, delta=more, logprobs=[])
    return _about("reasoning_summary_text.delta", index, item, summary_index=0, delta=more)


def closing(index: int, item: Json) -> list[Json]:
    at: Json
    if item["type"] == "message":
        part, at = item["content"][0], {"content_index": 0}
        text = _about("output_text.done", index, item, **at, text=part["text"], logprobs=[])
        done = _about("content_part.done", index, item, **at, part=part)
    else:
        part, at = item["summary"][0], {"summary_index": 0}
        text = _about("reasoning_summary_text.done", index, item, **at, text=part["text"])
        done = _about("reasoning_summary_part.done", index, item, **at, part=part)
    return [text, done, _whole(DONE, index, item)]


def played(index: int, item: Json) -> list[Json]:
    """All the events of an item that is already whole."""
    match item:
        case {"type": "message", "content": [{"type": "output_text", "text": text}]}:
            return [*opening(index, item), delta(index, item, text), *closing(index, item)]
        case {"type": kind} if kind in _STREAMED:
            name, field = _STREAMED[kind]
            text = item.get(field, "")
            return [
                _whole(ADDED, index, item | {field: "", "status": "in_progress"}),
                _about(f"{name}.delta", index, item, delta=text),
                _about(f"{name}.done", index, item, **{field: text}),
                _whole(DONE, index, item),
            ]
    return [_whole(ADDED, index, item), _whole(DONE, index, item)]
