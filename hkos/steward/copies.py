"""Tells whether a payload holds a copy of some text. No I/O.

Text is copied into prompts as JSON inside JSON, reflowed, or in part. So both sides are reduced to
their words, and a long text is known by any of its pieces.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from msgspec import json

LEAST_CHARS, PIECE_CHARS = 4, 24
"""A shorter text is found in anything. Any run of two pieces' length holds a whole piece."""

_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrtbf])")
_WORD = re.compile(r"[^\W_]+")


class Traces:
    def __init__(self) -> None:
        self._pieces: set[str] = set()
        self._lengths: dict[str, set[int]] = defaultdict(set)
        """Of the pieces that begin with these few characters."""

    def add(self, value: object) -> None:
        for text in map(words, _texts(value)):
            last = max(0, len(text) - PIECE_CHARS)
            for at in (*range(0, last, PIECE_CHARS), last) if len(text) >= LEAST_CHARS else ():
                self._pieces.add(piece := text[at : at + PIECE_CHARS])
                self._lengths[piece[:LEAST_CHARS]].add(len(piece))

    def found_in(self, text: str) -> bool:
        """`text` is from `words_of`."""
        return any(
            text[at : at + length] in self._pieces
            for at in range(len(text))
            for length in self._lengths.get(text[at : at + LEAST_CHARS], ())
        )


def words_of(payload: bytes) -> str:
    with suppress(ValueError, RecursionError):
        return words("\n".join(_texts(json.decode(payload))))
    return words(payload.decode(errors="replace"))


def words(text: str) -> str:
    plain = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
    paired = plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return " ".join(_WORD.findall(paired.casefold()))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if not name.isidentifier():  # A field's name is the program's, and in every entry.
                yield name
            yield from _texts(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
