"""The text of an entry, whatever JSON it holds."""

from collections.abc import Iterator

from msgspec import json

INDEXED_CHARS = 1 << 20
EMBEDDED_BYTES = 1536
"""Models of 512 tokens are common, and some servers refuse more than their model takes."""


def text_of(value: bytes, summary: str, most_chars: int = INDEXED_CHARS) -> str:
    pieces = [summary, "\n"] if summary else []
    for piece in _pieces(json.decode(value)):
        pieces.append(piece[:most_chars])
        if (most_chars := most_chars - len(piece)) <= 0:
            break
    return "".join(pieces).strip()


def opening(text: str) -> str:
    """As much as a vector stands for."""
    return text[:EMBEDDED_BYTES].encode()[:EMBEDDED_BYTES].decode(errors="ignore")


def _pieces(value: object) -> Iterator[str]:
    """Names count too: `{"allergy": "nuts"}` says little without its name."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{name}: "
            yield from _pieces(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _pieces(inner)
    elif value is not None:
        yield value if isinstance(value, str) else json.encode(value).decode()
        yield "\n"
