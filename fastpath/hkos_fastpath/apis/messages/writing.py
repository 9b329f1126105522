"""Writes a `Reply` as a message."""

from msgspec import json

from hkos.abi.chat import Reply, ToolCall
from hkos_fastpath.apis import replies, seals, sse
from hkos_fastpath.apis.blocks import BlockWriter, Kind
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Json, as_object
from hkos_fastpath.apis.messages import events
from hkos_fastpath.apis.verdicts import NOT_AN_OBJECT

_REASONS = {"end": "end_turn", "length": "max_tokens", "tools": "tool_use", "filtered": "refusal"}


class Writer(BlockWriter):
    played = staticmethod(events.played)
    failure = staticmethod(events.failure)

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._head: Json = {
            "id": replies.new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": request.prompt_tokens, "output_tokens": 0},
        }

    def whole(self, reply: Reply) -> bytes:
        return json.encode(self.body(reply))

    def takes_late_seal(self, reply: Reply) -> bool:
        # Clients take the last block for the answer, and a backend needs its reasoning back only
        # to go on after a call.
        return bool(reply.tool_calls)

    def new(self, kind: Kind) -> Json:
        if kind == "text":
            return {"type": "text", "text": ""}
        return {"type": "thinking", "thinking": "", "signature": ""}

    def filled(self, block: Json, text: str, seal: str) -> Json:
        if block["type"] == "text":
            return block | {"text": text}
        return block | {"thinking": text, "signature": seal or seals.MARK}

    def sealed(self, seal: str) -> Json:
        return {"type": "redacted_thinking", "data": seal}

    def call(self, call: ToolCall) -> Json | str:
        if (arguments := as_object(call.arguments)) is None:
            return NOT_AN_OBJECT
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}

    def finished(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.usage.prompt_tokens - reply.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": reply.usage.cached_tokens,
            "output_tokens": reply.usage.completion_tokens,
        }
        return self._head | {
            "content": self.blocks,
            "stop_reason": _REASONS[reply.stop],
            "usage": usage,
        }

    def beginning(self) -> list[Json]:
        return [{"type": "message_start", "message": self._head}]

    def ending(self, body: Json) -> list[Json]:
        return [events.ending(body), {"type": "message_stop"}]

    def opening(self, index: int, block: Json) -> list[Json]:
        return [events.start(index, block)]

    def delta(self, index: int, block: Json, more: str) -> Json:
        return events.delta(index, f"{block['type']}_delta", **{block["type"]: more})

    def closing(self, index: int, block: Json) -> list[Json]:
        if block["type"] == "text":
            return [events.stop(index)]
        return [
            events.delta(index, "signature_delta", signature=block["signature"]),
            events.stop(index),
        ]

    def frame(self, events: list[Json]) -> bytes:
        return sse.named(events)
