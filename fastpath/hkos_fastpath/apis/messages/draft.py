"""A backend's message, as far as it has come."""

from collections.abc import Iterator

from msgspec import Struct

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis import replies
from hkos_fastpath.apis.decoding import OBJECT, Json, as_object, from_backend, garbled, view
from hkos_fastpath.apis.messages import events
from hkos_fastpath.apis.wording import failed


class _Details(Struct, frozen=True):
    thinking_tokens: int | None = None


class Usage(Struct, frozen=True):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Message(Struct, frozen=True):
    content: list[events.Block] | None = None
    stop_reason: str | None = None
    usage: Json | None = None


class _Delta(Struct, frozen=True):
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    citation: Json | None = None
    stop_reason: str | None = None


class Event(Struct, frozen=True):
    type: str
    index: int = -1
    message: _Message | None = None
    content_block: events.Block | None = None
    delta: _Delta = _Delta()
    usage: Json | None = None


class Part:
    """One block."""

    def __init__(self, block: Json) -> None:
        self.block = dict(block)
        self.is_call = events.is_call(block)
        self.stopped = False
        self.pieces: list[str] = []

    def call(self) -> ToolCall:
        return events.as_call(self.block, "".join(self.pieces))

    def whole(self) -> Json:
        kind, more = self.block["type"], "".join(self.pieces)
        if not more:
            return self.block
        if kind in ("text", "thinking"):
            return self.block | {kind: self.block.get(kind, "") + more}
        arguments = as_object(more)
        return self.block | {"input": more if arguments is None else arguments}


class Draft:
    def __init__(self, output: replies.Output) -> None:
        self._output = output
        self._open: dict[int, Part] = {}
        self.head: Json = {}
        self.parts: list[Part] = []
        self.stop_reason: str | None = None
        self.usage = Usage()

    def whole(self, body: bytes) -> Json:
        message = from_backend(body, OBJECT)
        if message.get("content") is None:
            raise failed(body)
        for _ in self._take({"type": "message_start", "message": message}):
            pass
        return message

    def event(self, data: bytes) -> Iterator[tuple[Json, Part | None]]:
        """Each event that this one stands for, once it is taken, and the block that it is about."""
        event = from_backend(data, OBJECT)
        if event.get("type") == "error":
            raise failed(data)
        return self._take(event)

    def _take(self, event: Json) -> Iterator[tuple[Json, Part | None]]:
        known = view(event, Event)
        if not (known.message and (known.message.content or known.message.stop_reason)):
            yield event, self._apply(event, known)
            return
        # A message may start with its content in place. Spelt out, it takes the usual path.
        message = event["message"]
        steps = [event | {"message": message | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(message.get("content") or ()):
            steps += [events.start(index, block), events.stop(index)]
        for step in [*steps, events.ending(message)] if known.message.stop_reason else steps:
            yield from self._take(step)

    def _apply(self, event: Json, known: Event) -> Part | None:
        if known.type == "message_start" and known.message:
            self.head = event["message"] | {"usage": {}}
            self._count(known.message.usage)
        elif known.type == "message_delta":
            self.stop_reason = known.delta.stop_reason or self.stop_reason
            self.head |= event.get("delta", {}) | {"usage": self.head.get("usage", {})}
            self._count(known.usage)
        elif known.content_block:
            part = self._open[known.index] = Part(event["content_block"])
            self.parts.append(part)
            unseen = part.call().arguments if part.is_call else ""
            self._output.add(known.content_block.text, known.content_block.thinking, unseen)
            self.stop_reason = None
            return part
        elif known.type.startswith("content_block"):
            if known.index not in self._open:
                raise garbled(f"block {known.index} is not open")
            part = self._open[known.index]
            self._extend(part, known.delta)
            if known.type == "content_block_stop":
                part.stopped = not event.get("incomplete")
                del self._open[known.index]
            return part
        return None

    def _extend(self, part: Part, delta: _Delta) -> None:
        if delta.partial_json and not (part.is_call or part.block["type"] in events.PROVIDER_RUNS):
            raise garbled("a block that is no call has arguments")
        part.pieces.append(
            delta.partial_json if part.is_call else delta.text + delta.thinking + delta.partial_json
        )
        if delta.signature:
            part.block["signature"] = delta.signature
        if delta.citation:
            cited = view(part.block.get("citations") or [], list[Json])
            part.block["citations"] = [*cited, delta.citation]
        self._output.add(delta.text, delta.thinking, delta.partial_json)

    def _count(self, usage: Json | None) -> None:
        given = {name: n for name, n in (usage or {}).items() if n is not None and n != 0}
        self.head["usage"] = (usage or {}) | self.head["usage"] | given
        self.usage = view(self.head["usage"], Usage)

    @property
    def counts(self) -> replies.Counts:
        usage = self.usage
        read = (
            usage.input_tokens,
            usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
        )
        # Until the end, the count of output is only that of the first event.
        written = usage.output_tokens if self.stop_reason else None
        return replies.counts(sum(filter(None, read)), written)
