"""Writes a `Reply` for the two APIs whose replies are a row of blocks that open and close."""

from abc import ABC, abstractmethod
from typing import Literal

from hkos.abi.chat import RefusedCall, Reply, ToolCall
from hkos_fastpath.apis import turns
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.verdicts import ruled

Kind = Literal["text", "reasoning"]


class BlockWriter(ABC):
    def __init__(self) -> None:
        self.blocks: list[Json] = []
        self._open: tuple[Kind, Json, list[str]] | None = None
        self._chars = {"text": 0, "reasoning": 0}
        self._begun = False
        self._body: Json | None = None

    def piece(self, text: str, reasoning: str) -> bytes:
        return self.frame(
            [*self._begin(), *self._extend("reasoning", reasoning), *self._extend("text", text)]
        )

    def end(self, reply: Reply) -> bytes:
        return self.frame(self._finish(reply))

    def body(self, reply: Reply) -> Json:
        if self._body is None:
            self._finish(reply)
        return self._body or {}

    def _finish(self, reply: Reply) -> list[Json]:
        ids = turns.Ids()
        calls = [
            (c, self.call(ToolCall(ids.unique(c.id), c.name, c.arguments)))
            for c in reply.tool_calls
        ]
        reply = ruled(reply, (RefusedCall(c, b) if isinstance(b, str) else c for c, b in calls))
        events = self._begin() + self._extend(
            "reasoning", reply.reasoning[self._chars["reasoning"] :]
        )
        text = reply.text[self._chars["text"] :]
        if self._chars["text"] and not (self._open and self._open[0] == "reasoning"):
            # The reasoning's block has closed, so its seal must follow the text in one of its own.
            events += self._extend("text", text)
            events += self._seal(reply.seal if self.takes_late_seal(reply) else "")
        else:
            events += self._seal(reply.seal) + self._extend("text", text)
        events += self._close()
        for _, block in calls:
            events += [] if isinstance(block, str) else self._add(block)
        self._body = self.finished(reply)
        return events + self.ending(self._body)

    def _begin(self) -> list[Json]:
        begun, self._begun = self._begun, True
        return [] if begun else self.beginning()

    def _extend(self, kind: Kind, more: str) -> list[Json]:
        if not more:
            return []
        events = []
        if self._open is None or self._open[0] != kind:
            events = self._close()
            self._open = (kind, self.new(kind), [])
            events += self.opening(len(self.blocks), self._open[1])
        _, block, pieces = self._open
        pieces.append(more)
        self._chars[kind] += len(more)
        return [*events, self.delta(len(self.blocks), block, more)]

    def _close(self, seal: str = "") -> list[Json]:
        if self._open is None:
            return []
        (_, block, pieces), self._open = self._open, None
        self.blocks.append(self.filled(block, "".join(pieces), seal))
        return self.closing(len(self.blocks) - 1, self.blocks[-1])

    def _seal(self, seal: str) -> list[Json]:
        if self._open and self._open[0] == "reasoning":
            return self._close(seal)
        return self._close() + self._add(self.sealed(seal)) if seal else []

    def _add(self, block: Json) -> list[Json]:
        self.blocks.append(block)
        return self.played(len(self.blocks) - 1, block)

    def takes_late_seal(self, reply: Reply) -> bool:
        return True

    @abstractmethod
    def new(self, kind: Kind) -> Json: ...

    @abstractmethod
    def filled(self, block: Json, text: str, seal: str) -> Json: ...

    @abstractmethod
    def sealed(self, seal: str) -> Json:
        """A block of reasoning that has no text."""

    @abstractmethod
    def call(self, call: ToolCall) -> Json | str:
        """The call's block, or why this API cannot express it."""

    @abstractmethod
    def finished(self, reply: Reply) -> Json:
        """The whole body, around `blocks`."""

    @abstractmethod
    def beginning(self) -> list[Json]: ...

    @abstractmethod
    def ending(self, body: Json) -> list[Json]: ...

    @abstractmethod
    def opening(self, index: int, block: Json, /) -> list[Json]: ...

    @abstractmethod
    def delta(self, index: int, block: Json, more: str, /) -> Json: ...

    @abstractmethod
    def closing(self, index: int, block: Json, /) -> list[Json]: ...

    @abstractmethod
    def played(self, index: int, block: Json, /) -> list[Json]:
        """All the events of a block that is already whole."""

    @abstractmethod
    def frame(self, events: list[Json]) -> bytes: ...
