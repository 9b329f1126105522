"""Texts in the order they were seen, searched for the first that holds a value."""

from bisect import bisect_right
from collections.abc import Iterable

from msgspec import Struct

from hkos.abi.origins import Source
from hkos_fastpath.provenance import words

AROUND_BYTES, MAX_EXCERPT_BYTES = 100, 600

_END = words.END.encode()


class Place(Struct, frozen=True):
    trusted: bool
    source: Source
    name: str = ""
    call: str = ""


class Index:
    def __init__(self) -> None:
        self._text = bytearray(_END)
        self._starts: list[int] = []
        self._places: list[Place] = []

    def __len__(self) -> int:
        return len(self._text)

    def add(self, texts: Iterable[str], place: Place) -> None:
        self._starts.append(len(self._text))
        self._places.append(place)
        for text in dict.fromkeys(texts):
            self._text += words.marked(text) + _END

    def first(self, needles: list[bytes]) -> tuple[Place, str] | None:
        """Where any of `needles` first appears, and the text around it."""
        found = [(at + 1, len(n)) for n in needles if (at := self._text.find(n)) >= 0]
        if not found:
            return None
        at, size = min(found)
        before = self._text[max(0, at - AROUND_BYTES) : at].rpartition(_END)[2]
        after = self._text[at : at + min(size + AROUND_BYTES, MAX_EXCERPT_BYTES)].partition(_END)[0]
        place = self._places[bisect_right(self._starts, at) - 1]
        return place, words.unmarked(bytes(before + after))
