"""A backend's response, as far as it has come."""

from msgspec import Struct

from hkos.abi.chat import Stop
from hkos_fastpath.apis import replies
from hkos_fastpath.apis.decoding import OBJECT, Json, dumps, from_backend, garbled, view
from hkos_fastpath.apis.responses import events, items
from hkos_fastpath.apis.wording import failed

_TEXT = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class _Details(Struct, frozen=True):
    reasoning_tokens: int | None = None


class _Usage(Struct, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Why(Struct, frozen=True):
    reason: str | None = None


class _Response(Struct, frozen=True):
    status: str | None = None
    output: list[items.Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Why | None = None


class _Event(Struct, frozen=True):
    type: str
    response: _Response | None = None
    item: items.Item | None = None
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int = 0
    delta: str | Json | None = None


class Slot:
    """One item of the output."""

    def __init__(self, item: Json) -> None:
        self.item = item
        self.is_call = items.is_call(item)
        self.done = False
        self.parts = 0
        self.pieces: list[str] = []

    @property
    def is_whole(self) -> bool:
        """A patch or a shell command is still `in_progress` when the model has written it all."""
        status = self.item.get("status")
        unfinished = status == "in_progress" and self.item["type"] == "function_call"
        return self.done and status != "incomplete" and not unfinished

    def so_far(self) -> Json:
        if self.done or not (more := "".join(self.pieces)):
            return self.item
        partial: dict[str, Json] = {
            "message": {"content": [items.output_text(more)]},
            "reasoning": {"summary": [{"type": "summary_text", "text": more}]},
            "custom_tool_call": {"input": more},
        }
        return self.item | partial.get(self.item["type"], {"arguments": more})


class Draft:
    def __init__(self, output: replies.Output) -> None:
        self._output = output
        self._known: dict[int | str, Slot] = {}
        self._response = _Response()
        self._status: str | None = None
        self.head: Json = {}
        self.slots: list[Slot] = []

    def whole(self, body: bytes) -> None:
        response = from_backend(body, OBJECT)
        if response.get("output") is None:
            raise failed(body)
        known = view(response, _Response)
        self._end(response, known, known.status or "completed")

    def event(self, data: bytes) -> tuple[Json, Slot | None]:
        """The event, once it is taken, and the item that it is about."""
        event = from_backend(data, OBJECT)
        if event.get("type") == "error" or event.get("error"):
            raise failed(data)
        known = view(event, _Event)
        if known.type in events.TERMINAL:
            if known.response is None:
                raise garbled("its last event has no response")
            status = known.type.removeprefix("response.")
            # Some servers send `response.completed` for a response that says it is not.
            status = known.response.status or status if status == "completed" else status
            self._end(event["response"], known.response, status)
        elif known.response:
            self.head = event["response"]
        else:
            return event, self._apply(event, known)
        return event, None

    def _apply(self, event: Json, known: _Event) -> Slot | None:
        # Some servers give no index, and some give a call no id but its call id.
        ids = (known.item.id, known.item.call_id) if known.item else (known.item_id,)
        keys: list[int | str] = [id for id in ids if id]
        keys = keys if known.output_index is None else [known.output_index]
        slot = next((self._known[key] for key in keys if key in self._known), None)
        if known.item:
            if slot is None or slot.done or known.type == events.ADDED:
                if slot and slot.item == event["item"] and known.type == events.DONE:
                    return slot
                self.slots.append(slot := Slot(event["item"]))
                self._known |= dict.fromkeys([*keys, *filter(None, ids)], slot)
            if known.type == events.DONE:
                self._complete(slot, event["item"])
        elif known.summary_index and known.type == "response.reasoning_summary_part.added":
            self._output.add(reasoning="\n\n")
        elif isinstance(more := known.delta, str):
            if slot:
                slot.pieces.append(more)
            text, reasoning = more * (known.type in _TEXT), more * (known.type in _REASONING)
            self._output.add(text, reasoning, "" if text or reasoning else more)
        return slot

    def _complete(self, slot: Slot, item: Json) -> None:
        if items.is_call(item) != slot.is_call:
            raise garbled("an item changed its kind")
        if not slot.done and not slot.pieces:
            known = view(item, items.Item)
            self._output.add(known.text, known.reasoning, dumps(item) if slot.is_call else "")
        slot.item, slot.done = item, True

    def _end(self, response: Json, known: _Response, status: str) -> None:
        """The final output repeats the streamed items, or omits them, or has more."""
        self.head, self._response = response, known
        unmatched = list(self.slots)
        for item in response.get("output") or ():
            likeness = [(_likeness(slot, item), slot) for slot in unmatched]
            score, slot = max(likeness, key=lambda pair: pair[0], default=(0, Slot(item)))
            if score:
                unmatched.remove(slot)
            else:
                self.slots.append(slot := Slot(item))
            # A call that is done may have been judged and sent. It cannot be changed now.
            if not (slot.is_call and slot.done):
                self._complete(slot, item)
        self._status = status

    @property
    def ended(self) -> bool:
        return self._status is not None

    def stop(self, calls: bool) -> Stop | None:
        why = self._response.incomplete_details
        if self._status == "incomplete":
            return "filtered" if why and why.reason == "content_filter" else "length"
        return None if self._status != "completed" else "tools" if calls else "end"

    @property
    def counts(self) -> replies.Counts:
        usage = self._response.usage or _Usage()
        return replies.counts(usage.input_tokens, usage.output_tokens)

    @property
    def reasoning_tokens(self) -> int | None:
        usage = self._response.usage or _Usage()
        return (usage.output_tokens_details or _Details()).reasoning_tokens


def _likeness(slot: Slot, item: Json) -> int:
    """Zero if they cannot be one item. Some servers make up new ids for the final output."""
    if slot.item["type"] != item["type"]:
        return 0
    same_id = bool(item.get("id")) and slot.item.get("id") == item["id"]
    if not slot.is_call:
        return 1 + same_id
    same_call = bool(item.get("call_id")) and slot.item.get("call_id") == item["call_id"]
    same_words = all(
        slot.item.get(f) == item.get(f)
        for f in ("name", "arguments", "input", "action", "operation")
    )
    return 4 * same_id + 2 * same_call + same_words
