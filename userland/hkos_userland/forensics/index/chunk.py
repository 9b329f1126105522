"""The index of one run of records, as columns of numbers. No I/O."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from zlib import crc32

from msgspec import Struct

from hkos.abi.records import Record
from hkos_tcb.chain import Chain
from hkos_userland.forensics.selection import Selection, keys_of, tool_of, verdict_of

FIELDS = ("calls", "tasks", "key", "tool", "verdict", "agent", "kinds", "domain")
"""Of a `Selection`, the most telling first. Each has a sorted column of `code << 32 | place`."""

Column = Sequence[int]
Wanted = dict[str, set[int]]


class Span(Struct, frozen=True):
    start: Chain
    end: Chain
    earliest_ns: int
    latest_ns: int
    last_offset: int
    last_digest: int

    def may_hold(self, selection: Selection) -> bool:
        return (
            (selection.first is None or selection.first <= self.end.length)
            and (selection.since_ns is None or selection.since_ns <= self.latest_ns)
            and (selection.until_ns is None or self.earliest_ns <= selection.until_ns)
        )


class Draft:
    """A chunk that is still growing."""

    def __init__(self, start: Chain) -> None:
        self.start = self.end = start
        self._times: list[int] = []
        self._plain = {"offsets": array("Q", [start.offset]), "digests": array("Q")}
        self._places = {field: defaultdict[str | None, list[int]](list) for field in FIELDS}
        self._sorted: dict[str, Column] = {}

    def add(self, line: bytes, record: Record) -> None:
        """The caller moves `end`."""
        place, event, places = len(self._times), record.event, self._places
        self._times.append(record.at_ns)
        self._plain["offsets"].append(self._plain["offsets"][-1] + len(line))
        self._plain["digests"].append(digest(line))
        places["calls"][record.call].append(place)
        places["tasks"][record.task].append(place)
        places["tool"][tool_of(event)].append(place)
        places["verdict"][verdict_of(event)].append(place)
        places["agent"][record.agent].append(place)
        places["kinds"][type(event).__name__].append(place)
        places["domain"][record.domain].append(place)
        for key in keys_of(event):
            places["key"][key].append(place)
        self._sorted.clear()

    def span(self) -> Span:
        last = self._plain["offsets"][-2], self._plain["digests"][-1]
        return Span(self.start, self.end, min(self._times), max(self._times), *last)

    def column(self, name: str) -> Column:
        if name in self._plain:
            return self._plain[name]
        if name not in self._sorted:
            coded = ((_code(k), at) for k, at in self._places[name].items() if k is not None)
            entries = [code << 32 | place for code, places in coded for place in places]
            self._sorted[name] = array("Q", sorted(entries))
        return self._sorted[name]

    def columns(self) -> dict[str, Column]:
        return {name: self.column(name) for name in (*self._plain, *FIELDS)}


def digest(line: bytes) -> int:
    return int.from_bytes(sha256(line).digest()[:8])


def wanted_by(selection: Selection) -> Wanted:
    asked = ((field, getattr(selection, field)) for field in FIELDS)
    return {
        field: set(map(_code, [terms] if isinstance(terms, str) else terms))
        for field, terms in asked
        if terms is not None
    }


def candidates(wanted: Wanted, within: range, column: Callable[[str], Column]) -> Iterable[int]:
    """The places that may meet `wanted`, in order. Two terms can share a code."""
    found: set[int] | None = None
    for field, codes in wanted.items():
        here = {entry & 0xFFFFFFFF for entry in _entries(column(field), codes)}
        if not (found := here if found is None else found & here):
            break
    return within if found is None else sorted(filter(within.__contains__, found))


def _entries(column: Column, codes: set[int]) -> Iterable[int]:
    if len(codes) > len(column) // 16:  # One pass costs less than so many searches.
        return (entry for entry in column if entry >> 32 in codes)
    runs = ((bisect_left(column, c << 32), bisect_left(column, c + 1 << 32)) for c in codes)
    return (entry for start, end in runs for entry in column[start:end])


def _code(term: str) -> int:
    return crc32(term.encode(errors="surrogatepass"))
