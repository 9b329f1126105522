"""Relays a message.

A call's block stops even when the call was cut short. So calls are held until the model goes on to
something else or the message ends well, and only then judged. Blocks are numbered as they are sent.
"""

from msgspec import json

from hkos.abi.chat import RefusedCall
from hkos_fastpath.apis import replies, sse
from hkos_fastpath.apis.contract import Judge, Outcome, Request
from hkos_fastpath.apis.decoding import Json, as_object
from hkos_fastpath.apis.messages import events
from hkos_fastpath.apis.messages.draft import Draft, Part
from hkos_fastpath.apis.verdicts import NOT_AN_OBJECT, amended, verdict
from hkos_fastpath.apis.wording import explanation


class Relay:
    def __init__(self, request: Request, judge: Judge) -> None:
        self._judge = judge
        self._output = replies.Output()
        self._draft = Draft(self._output)
        self._held: list[Part] = []
        self._sent: dict[Part, int] = {}
        self._plain: tuple[bytes, bytes] | None = None
        self._ended = False

    async def whole(self, body: bytes) -> bytes:
        message = self._draft.whole(body)
        replies.finished(events.stop_of(self._draft.stop_reason, False))
        for part in self._draft.parts:
            if not part.is_call:
                self._sent[part] = len(self._sent)
            elif self._ends_well():
                await self._release(part)
        sent = amended(body, message | self._as_sent())
        self._plain = (body, sent)
        return sent

    async def event(self, data: bytes) -> bytes:
        if self._ended or data in (b"", b"[DONE]"):
            return b""
        out: list[Json] = []
        for event, part in self._draft.event(data):
            if part is None:
                out += await self._of_message(event)
            elif not part.is_call:
                if part not in self._sent:
                    out += await self._settle()
                    self._sent[part] = len(self._sent)
                out.append(event | {"index": self._sent[part]})
            elif "content_block" in event:
                self._held.append(part)
        return sse.named(out)

    async def _of_message(self, event: Json) -> list[Json]:
        if event["type"] == "message_stop":
            replies.finished(events.stop_of(self._draft.stop_reason, False))
            self._ended = True
        if event["type"] != "message_delta" or not event.get("delta", {}).get("stop_reason"):
            return [event]
        out = await self._settle() if self._ends_well() else []
        self._held.clear()
        return [*out, event | {"delta": event["delta"] | {"stop_reason": self._stop_reason()}}]

    async def _settle(self) -> list[Json]:
        ready = [part for part in self._held if part.stopped]
        self._held = [part for part in self._held if not part.stopped]
        return [event for part in ready for event in await self._release(part)]

    async def _release(self, part: Part) -> list[Json]:
        call = part.call()
        # The official client mends broken JSON, and so would run what no one has judged.
        broken = as_object(call.arguments) is None
        found = RefusedCall(call, NOT_AN_OBJECT) if broken else await verdict(call, self._judge)
        block = part.block
        if isinstance(found, RefusedCall):
            after_text = any(sent.block["type"] == "text" for sent in self._sent)
            block = {"type": "text", "text": explanation([found], after_text=after_text)}
        elif "arguments" in block and "input" not in block:
            as_text = isinstance(block["arguments"], str)
            block = block | {
                "arguments": found.arguments if as_text else as_object(found.arguments)
            }
        else:
            block = block | {"input": as_object(found.arguments)}
        self._sent[Part(block)] = index = len(self._sent)
        return events.played(index, block)

    def _ends_well(self) -> bool:
        return events.stop_of(self._draft.stop_reason, True) == "tools"

    def _has_calls(self) -> bool:
        return any(part.is_call for part in self._sent)

    def _stop_reason(self) -> str | None:
        reason = self._draft.stop_reason
        return "end_turn" if reason == "tool_use" and not self._has_calls() else reason

    def _as_sent(self) -> Json:
        return {
            "content": [part.whole() for part in self._sent],
            "stop_reason": self._stop_reason(),
        }

    def end(self) -> bytes:
        replies.finished(events.stop_of(self._draft.stop_reason, False))
        ended, self._ended = self._ended, True
        return b"" if ended else sse.named([{"type": "message_stop"}])

    def failure(self, status: int, code: str, message: str) -> bytes:
        return events.failure(status, code, message)

    def outcome(self) -> Outcome:
        draft = self._draft
        said, sent = self._plain or (
            json.encode(draft.head | {"content": [part.whole() for part in draft.parts]}),
            json.encode(draft.head | self._as_sent()),
        )
        stop = events.stop_of(draft.stop_reason, self._has_calls()) or "cut"
        return Outcome(stop, *draft.counts, self._output.size_bytes, said, sent)
