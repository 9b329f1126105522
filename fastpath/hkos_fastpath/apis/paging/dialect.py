"""How one API spells calls, results and tools.

A history is a list of *items*, and a model's *turn* is a run of them. The *pieces* of a turn are
the list in which its calls lie. Nothing here changes what it is given, or checks it: what is not
understood is left as it is, for the model server to judge.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.turns import CACHE_MARKS
from hkos_fastpath.context.trimming import Said

Content = str | list[Json]
Told = list[tuple[str, str]]
"""What an agent was sent of turns that it does not know of, each part with its kind."""

_TEXTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "file", "input_file", "document")


class Output(Struct, frozen=True):
    """A tool's result."""

    id: str
    content: Any
    failed: bool = False
    block: int = 0
    """Its place in its item."""

    @property
    def media(self) -> list[Json]:
        """Without cache marks, of which a request may have only a few."""
        return [
            {name: value for name, value in part.items() if name not in CACHE_MARKS}
            for part in objects(self.content)
            if part.get("type") in _MEDIA
        ]

    @property
    def is_plain(self) -> bool:
        """Other parts, such as a reference to a tool, mean something to the server."""
        return isinstance(self.content, str) or (
            isinstance(self.content, list)
            and all(
                isinstance(part, dict) and part.get("type") in _TEXTS + _MEDIA
                for part in self.content
            )
        )


class Dialect(ABC):
    TEXT = "text"
    """The type of a part of a result that is text."""
    CALL_ID = "id"

    @abstractmethod
    def read(self, item: Json) -> Iterator[Said | ToolCall | Output]: ...

    @abstractmethod
    def with_content(self, item: Json, output: Output, content: Content) -> Json: ...

    def by_model(self, item: Json) -> bool:
        return item.get("role") == "assistant"

    @abstractmethod
    def turn(self, reply: Json) -> list[Json]:
        """A reply's body, as items of the history."""

    @abstractmethod
    def pieces(self, turn: list[Json]) -> list[Json]: ...

    @abstractmethod
    def with_pieces(self, turn: list[Json], pieces: list[Json]) -> list[Json]: ...

    @abstractmethod
    def call(self, piece: Json) -> ToolCall | None: ...

    @abstractmethod
    def without(self, turn: list[Json], told: Told) -> list[Json]:
        """The agent's copy of a turn, less what came from earlier rounds."""

    @abstractmethod
    def calling(self, id: str, name: str, arguments: Json) -> list[Json]:
        """A turn that is one call."""

    @abstractmethod
    def answer(self, id: str, content: Content, *, failed: bool) -> Json: ...

    def with_answer(self, after: list[Json], n: int, answer: Json) -> list[Json]:
        """The items that follow a turn, with the answer to its call `n` among their results."""
        return inserted(after, n, answer, [self._is_output(item) for item in after])

    @abstractmethod
    def spec(self, name: str, description: str, parameters: Json) -> Json: ...

    @abstractmethod
    def opened(self, choice: Any, tools: list[Json], spec: Json) -> Json:
        """The fields that let the model call `spec`, and otherwise only what `choice` allows."""

    @abstractmethod
    def no_call(self) -> object:
        """The `tool_choice` that forbids all."""

    def signature(self, item: Json) -> str:
        """Of its thinking, if a server may refuse that once anything before it has changed."""
        return ""

    def unsigned(self, item: Json) -> list[Json]:
        """What is left of it without that thinking."""
        return [item]

    def calls(self, turn: list[Json]) -> list[ToolCall]:
        return [call for piece in self.pieces(turn) if (call := self.call(piece))]

    def stood_in(self, output: Output, text: str) -> Content:
        """A cache mark inside the result passes to its stand-in."""
        marks = {n: part[n] for part in objects(output.content) for n in CACHE_MARKS if n in part}
        return [{"type": self.TEXT, "text": text} | marks] if marks else text

    def _is_output(self, item: Json) -> bool:
        return any(isinstance(each, Output) for each in self.read(item))


def objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(str(p.get("text", "")) for p in objects(content) if p.get("type") in _TEXTS)


def said(role: object, content: object) -> Iterator[Said]:
    if text := text_of(content):
        system = role in ("system", "developer")
        yield Said("model" if role == "assistant" else "system" if system else "user", text)


def inserted(row: list[Json], n: int, new: Json, alike: list[bool]) -> list[Json]:
    """`new` as number `n` of those that `row` begins with and that are `alike`."""
    at = min(n, [*alike, False].index(False))
    return [*row[:at], new, *row[at:]]
