"""Writes a `Reply` as a response."""

from functools import cached_property

from msgspec import Raw, json

from hkos.abi.chat import Reply, ToolCall
from hkos_fastpath.apis import replies, seals
from hkos_fastpath.apis.blocks import BlockWriter, Kind
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Json, as_object, present
from hkos_fastpath.apis.responses import events, items, prompts, tools
from hkos_fastpath.apis.responses.request import echo

_ECHOED = (
    "instructions max_output_tokens metadata parallel_tool_calls reasoning store temperature text "
    "tool_choice top_p truncation user"
).split()
_INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}


class Writer(BlockWriter):
    opening = staticmethod(events.opening)
    delta = staticmethod(events.delta)
    closing = staticmethod(events.closing)
    played = staticmethod(events.played)

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request, self._sequence = request, events.Sequence()
        asked = {k: v for k, v in request.fields.items() if k in _ECHOED and bytes(v) != b"null"}
        asked |= present(tools=request.tools and Raw(request.tools))
        self._head = events.blank(request.model) | asked | echo(request)

    @cached_property
    def _offered(self) -> dict[str, tools.Offered]:
        return prompts.opened(self._request)[2]

    def whole(self, reply: Reply) -> bytes:
        return json.encode(self.body(reply))

    def failure(self, status: int, code: str, message: str) -> bytes:
        return self._sequence.failure(self._head | {"output": self.blocks}, status, code, message)

    def new(self, kind: Kind) -> Json:
        if kind == "text":
            return items.message("")
        return self.sealed(seals.MARK) | {"summary": [{"type": "summary_text", "text": ""}]}

    def filled(self, block: Json, text: str, seal: str) -> Json:
        if block["type"] == "message":
            return block | {"content": [items.output_text(text)]}
        summary = [{"type": "summary_text", "text": text}]
        return block | {"summary": summary, "encrypted_content": seal or seals.MARK}

    def sealed(self, seal: str) -> Json:
        id = replies.new_id("rs_")
        return {"type": "reasoning", "id": id, "summary": [], "encrypted_content": seal}

    def call(self, call: ToolCall) -> Json | str:
        tool = self._offered.get(call.name) or tools.Offered({}, call.name, None, custom=False)
        item = present(
            call_id=call.id, name=tool.name, namespace=tool.namespace, status="completed"
        )
        if not tool.custom:
            return item | {
                "type": "function_call",
                "id": replies.new_id("fc_"),
                "arguments": call.arguments,
            }
        match as_object(call.arguments):
            case {"input": str(text), **others} if not others:
                return item | {
                    "type": "custom_tool_call",
                    "id": replies.new_id("ctc_"),
                    "input": text,
                }
        return "its only argument must be `input`, a string"

    def finished(self, reply: Reply) -> Json:
        usage, why = reply.usage, _INCOMPLETE.get(reply.stop)
        return self._head | {
            "status": "incomplete" if why else "completed",
            "incomplete_details": why and {"reason": why},
            "output": self.blocks,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def beginning(self) -> list[Json]:
        return [
            {"type": f"response.{step}", "response": self._head}
            for step in ("created", "in_progress")
        ]

    def ending(self, body: Json) -> list[Json]:
        return [{"type": f"response.{body['status']}", "response": body}]

    def frame(self, events: list[Json]) -> bytes:
        return self._sequence.frame(events)
