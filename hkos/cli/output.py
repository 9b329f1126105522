"""Printing. Agents' text is shown as text: nothing in it can move the cursor or reorder a line."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import json


def inert(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(error: object, status: int) -> int:
    print("hkos:", "\n".join(map(inert, str(error).split("\n"))), file=sys.stderr)
    return status


def json_text(value: object) -> str:
    """JSON, with whatever a terminal might act on written as an escape."""
    text = json.encode(value).decode()
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def print_json(value: object) -> None:
    print(json_text(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([inert(_cell(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def clock(at_ns: int) -> str:
    return datetime.fromtimestamp(at_ns / 1e9).isoformat(" ", "milliseconds")


def _cell(value: object) -> str:
    if isinstance(value, list):
        value = ",".join(value) or None
    return "-" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _escape(character: str) -> str:
    units = character.encode("utf-16-be").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)
