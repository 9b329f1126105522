"""Which of the log's segments are old enough to retire."""

import mmap
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import json

from hkos.abi import records as ev
from hkos.home import Home
from hkos.steward import lineage, orders
from hkos_tcb.chain import Corrupt
from hkos_tcb.store import Store
from hkos_userland.forensics.beginning import beginning

_CLOSING = ev.Retired, ev.Stopped
"""What closing a segment adds to it. That does not make it young."""


def close_segments(home: Home, age_ns: int) -> None:
    """Have new files begun if the log's has a record this old. A quiet log would never fill it."""
    log = Store(home).segments()
    first = next(log.lines(log.starts[-1]), b"") if log.starts else b""
    if first.endswith(b"\n") and _is_older(_decode(first, log.path(log.starts[-1])), age_ns):
        orders.declare(home, ev.Retired(beginning(home, log)[0].length))


def due(home: Home, age_ns: int) -> int:
    """The last record of the closed segments that are wholly this old, or 0 if there is none."""
    log, signed, length = Store(home).segments(), Store(home).checkpoint().length, 0
    for segment in map(log.path, log.starts[:-1]):
        tail = [_decode(line, segment) for line in islice(_backwards(segment), len(_CLOSING) + 1)]
        dated = next(
            (line for line in tail if not isinstance(line.record.event, _CLOSING)), tail[0]
        )
        if tail[0].seq > signed or not _is_older(dated, age_ns):
            break
        length = tail[0].seq
    return length


def _backwards(segment: Path) -> Iterator[bytes]:
    with segment.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        end = len(text)
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            yield text[start:end]
            end = start


def _decode(line: bytes, segment: Path) -> lineage.Line:
    try:
        return json.decode(line, type=lineage.Line)
    except ValueError:
        raise Corrupt(f"{segment.name} is damaged; see hkos audit verify") from None


def _is_older(line: lineage.Line, age_ns: int) -> bool:
    return line.record.at_ns <= time.time_ns() - age_ns
