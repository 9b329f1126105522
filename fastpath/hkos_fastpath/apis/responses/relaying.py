"""Relays a response.

A call's item may be done although the call was cut short. So calls are held until the model goes on
to something else or the response completes, and only then judged. The events of a call that is
allowed are written anew from the item that was judged, and the final output is what was sent.
"""

from msgspec import json

from hkos.abi.chat import RefusedCall
from hkos_fastpath.apis import replies, turns
from hkos_fastpath.apis.contract import Judge, Outcome, Request
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.responses import events, items
from hkos_fastpath.apis.responses.draft import Draft, Slot
from hkos_fastpath.apis.responses.request import echo
from hkos_fastpath.apis.verdicts import amended, verdict
from hkos_fastpath.apis.wording import explanation, unfinished

_OF_CALLS = ("function_call", "custom_tool_call", "shell_call", "apply_patch")
_OF_PARTS = ("response.content_part.", "response.output_text.", "response.reasoning_text.")


class Relay:
    def __init__(self, request: Request, judge: Judge) -> None:
        self._request, self._judge = request, judge
        self._output = replies.Output()
        self._draft = Draft(self._output)
        self._sequence = events.Sequence()
        self._judged: set[Slot] = set()
        self._sent: dict[Slot, int] = {}
        self._ids = turns.Ids()
        self._plain: tuple[bytes, bytes] | None = None

    async def whole(self, body: bytes) -> bytes:
        self._draft.whole(body)
        await self._settle(streaming=False)
        sent = amended(body, self._as_sent())
        self._plain = (body, sent)
        return sent

    async def event(self, data: bytes) -> bytes:
        if self._draft.ended or data in (b"", b"[DONE]"):
            return b""
        event, slot = self._draft.event(data)
        out: list[Json] = []
        if event.get("response") is not None:
            out = await self._settle(streaming=True) if self._draft.ended else []
            out.append(event | {"response": self._as_sent()})
        elif slot is None:
            out = [] if any(name in event["type"] for name in _OF_CALLS) else [event]
        elif not slot.is_call:
            if slot not in self._sent:
                for held in self._draft.slots:
                    out += await self._release(held, streaming=True)
                self._sent[slot] = len(self._sent)
            if event["type"].startswith(_OF_PARTS):
                # llama-server does not number parts, and the official client needs that.
                slot.parts += event["type"] == "response.content_part.added"
                event.setdefault("content_index", max(slot.parts - 1, 0))
            out.append(event | {"output_index": self._sent[slot]})
        return self._sequence.frame(out)

    async def _settle(self, *, streaming: bool) -> list[Json]:
        """Send what is left, now that the response has ended."""
        out = []
        for slot in self._draft.slots:
            if not slot.is_call and slot not in self._sent:
                out += self._send(slot)
            elif self._draft.stop(calls=True) == "tools":
                out += await self._release(slot, streaming=streaming)
        return out

    async def _release(self, slot: Slot, *, streaming: bool) -> list[Json]:
        if not (slot.is_call and slot.is_whole) or slot in self._judged:
            return []
        self._judged.add(slot)
        item = dict(slot.item)
        if streaming and item.get("call_id"):
            # The official client gives up on a stream in which two calls have one id.
            taken = any(sent.item.get("call_id") == item["call_id"] for sent in self._sent)
            fresh = self._ids.unique(item["call_id"])
            item["call_id"] = fresh if taken else item["call_id"]
        call = items.as_call(item)
        found = await verdict(call, self._judge)
        if isinstance(found, RefusedCall):
            after_text = any(sent.item["type"] == "message" for sent in self._sent)
            item = items.message(explanation([found], after_text=after_text))
        elif found.arguments != call.arguments:
            item["arguments"] = found.arguments
        return self._send(Slot(item))

    def _send(self, slot: Slot) -> list[Json]:
        self._sent[slot] = index = len(self._sent)
        return events.played(index, slot.item)

    def _as_sent(self) -> Json:
        head = self._draft.head or events.blank(self._request.model)
        return head | echo(self._request) | {"output": [slot.so_far() for slot in self._sent]}

    def end(self) -> bytes:
        if not self._draft.ended:
            raise unfinished()
        return b""

    def failure(self, status: int, code: str, message: str) -> bytes:
        return self._sequence.failure(self._as_sent(), status, code, message)

    def outcome(self) -> Outcome:
        draft = self._draft
        said, sent = self._plain or (
            json.encode(draft.head | {"output": [slot.so_far() for slot in draft.slots]}),
            json.encode(self._as_sent()),
        )
        stop = draft.stop(any(slot.is_call for slot in self._sent)) or "cut"
        return Outcome(stop, *draft.counts, self._output.size_bytes, said, sent)
