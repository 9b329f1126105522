"""The paths and identifiers in a text: what a model cannot guess, and may need to write again."""

import re
from collections import Counter

MAX_SCANNED = 1 << 18
"""Of a longer text, only the two ends are read. This runs in the gate, where others wait."""
_NOISE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\\[nrt]")
"""A terminal's colours, and white space as JSON writes it. Both stick to the next word."""
_WORD = re.compile(r"[\w/][\w./@-]{2,}\(?", re.ASCII)
_NOT_PROSE = re.compile(r"[_/.@(\d]|[a-z][A-Z]")
_STEM = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])")
_LONGEST, _SHORTEST_NUMBER = 120, 5


def names_in(text: str, scanned: int = MAX_SCANNED) -> dict[str, int]:
    """How often each occurs, in the order in which they first do."""
    if len(text) > (scanned := min(scanned, MAX_SCANNED)):
        text = f"{text[: scanned // 2]}\n{text[len(text) - scanned // 2 :]}"
    if "\\" in text or "\x1b" in text:
        text = _NOISE.sub(" ", text)
    names: dict[str, int] = {}
    for word, count in Counter(_WORD.findall(text)).items():
        word = word.rstrip(".-")
        is_small_number = len(word) < _SHORTEST_NUMBER and not word.strip("0123456789.-/(")
        if len(word) > _LONGEST or is_small_number or not _NOT_PROSE.search(word):
            continue
        word = word.rstrip("(")
        names[word] = names.get(word, 0) + count
        # A part of a path may fit where the whole does not, and a folder stands for many files.
        for part in word.split("/") if "/" in word else ():
            if len(part) > 3:
                names[part] = names.get(part, 0) + count
    return names


def stems_in(text: str) -> set[str]:
    """Its words, with names taken apart: `readHTTP_header` has read, http and header."""
    return {stem.lower() for stem in _STEM.findall(text)}
