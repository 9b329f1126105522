"""An extractive summary: the sentences of a text that say most, in their order, with no model.

A sentence scores by the words of the focus that it has, and then by how much it tells: a word
counts for more the fewer sentences have it. So the one error in a long log comes before the
thousand lines that are all alike.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator

from msgspec import json

from hkos_fastpath.inference.backend import BYTES_PER_TOKEN

GAP = " … "
_BREAK = re.compile(r'\n\s*|(?<=[.!?])\s+|(?<=[。！？])|(?<=["}\]],)(?=["{\[])')  # noqa: RUF001
_WORD = re.compile(r"[^\W\d_]{2,}")
_PIECE_CHARS = 300


def extract(text: str, tokens: int, focus: str = "") -> str:
    if _size(text) <= (room := tokens * BYTES_PER_TOKEN):
        return text
    pieces = list(_pieces(text, min(_PIECE_CHARS, room - _size(GAP))))
    words = [set(_WORD.findall(piece.casefold())) for piece in pieces]
    counts = Counter(word for each in words for word in each)
    worth = {word: math.log((len(pieces) + 1) / count) for word, count in counts.items()}
    wanted = set(_WORD.findall(focus.casefold()))

    def rank(n: int) -> tuple[float, float]:
        told = math.fsum(map(worth.__getitem__, words[n])) / math.sqrt(len(words[n]) or 1)
        return -math.fsum(map(worth.__getitem__, words[n] & wanted)), -told

    chosen: dict[str, int] = {}
    for n in sorted(range(len(pieces)), key=rank):
        if pieces[n] not in chosen and (size := _size(pieces[n] + GAP)) <= room:
            chosen[pieces[n]], room = n, room - size
    places = set(chosen.values())
    parts = (("\n" if n - 1 in places else GAP) * bool(n) + pieces[n] for n in sorted(places))
    return "".join(parts).lstrip()


def _pieces(text: str, most_bytes: int) -> Iterator[str]:
    """Sentences, lines or fields. A long one is split, between words if it has any."""
    for sentence in _BREAK.split(text):
        at = 0
        while at < len(sentence):
            piece = sentence[at : at + most_bytes]
            while (size := _size(piece)) > most_bytes:
                piece = piece[: len(piece) * most_bytes // size]
            if at + len(piece) < len(sentence):
                piece = piece[: piece.rfind(" ") + 1] or piece
            at += len(piece)
            if piece.strip():
                yield piece.strip()


def _size(text: str) -> int:
    """As a prompt is measured."""
    return len(json.encode(text)) - 2
