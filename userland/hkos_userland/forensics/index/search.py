"""Walks a log chunk by chunk, taking each from the shelf or else scanning it."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, groupby, islice, tee

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from hkos.abi.records import Record
from hkos.home import Home
from hkos_tcb.chain import Chain, Corrupt
from hkos_tcb.store import Store
from hkos_userland.forensics.beginning import beginning
from hkos_userland.forensics.index.chunk import Column, Draft, Span, candidates, digest, wanted_by
from hkos_userland.forensics.index.shelf import Shelf
from hkos_userland.forensics.selection import Numbered, Selection

CHUNK_RECORDS = 4096
"""Each query scans what follows the last full chunk, and looks once into every other."""


class _Line(Struct):
    hash: str
    record: Record


_decode_line, _decode = json.Decoder(_Line).decode, json.Decoder(Record).decode


class Chunk(Struct):
    span: Span
    columns: dict[str, Column] = {}
    """Those that have been needed."""
    draft: Draft | None = None


class Index:
    """Follows a log that grows. Raises `Corrupt` on coming to a record that is wrong."""

    def __init__(self, home: Home) -> None:
        self._store, self._shelf = Store(home), Shelf(home)
        # The checkpoint first: a live log only grows past it.
        self._point, self._log = self._store.checkpoint(), self._store.segments()
        self.start, _ = beginning(home, self._log)
        self._shelved = self._shelf.spans()
        self._full: list[Chunk] = []
        self._draft = Draft(self.start)
        self._tail: Chunk | None = None

    def length(self) -> int:
        for _ in self._chunks():
            pass
        return self._draft.end.length

    def records(self, selection: Selection) -> Iterator[Numbered]:
        wanted, last = wanted_by(selection), selection.last
        for chunk in self._chunks():
            before, end = chunk.span.start.length, chunk.span.end.length
            if chunk.span.may_hold(selection):
                stop = end if last is None else min(last, end)
                within = range(max(0, (selection.first or 0) - before - 1), stop - before)
                places = candidates(wanted, within, partial(self._column, chunk))
                for seq, line in self._lines(chunk, places):
                    if selection.admits(seq, record := _decode_line(line).record):
                        yield seq, record
            if last is not None and last <= end:
                return

    def _chunks(self) -> Iterator[Chunk]:
        """Several of these may be under way at once, so each keeps only its own count."""
        for n in count():
            if n == len(self._full):
                try:
                    self._advance()
                except Corrupt:
                    yield from self._last()  # What precedes the fault is sound, and may be wanted.
                    raise
            if n == len(self._full):
                yield from self._last()
                return
            yield self._full[n]

    def _last(self) -> Iterator[Chunk]:
        if (draft := self._draft).end != draft.start:
            if not (self._tail and self._tail.span.end == draft.end):
                self._tail = Chunk(draft.span(), draft=draft)
            yield self._tail

    def _advance(self) -> None:
        """By one full chunk, or else to the end of the log."""
        span = self._shelved.get((draft := self._draft).start.length)
        if span and span.start == draft.start and self._is_in_log(span):
            chunk = Chunk(span)
            self._check_signed(chunk)
        elif self._scan(draft):
            chunk = Chunk(draft.span(), draft.columns())
            if self._shelf.put(chunk.span, chunk.columns):
                chunk.columns = {}
        else:
            stale, self._shelved = self._shelved, {}
            self._shelf.drop(stale)
            return
        self._shelved.pop(draft.start.length, None)
        self._full.append(chunk)
        self._draft = Draft(chunk.span.end)

    def _is_in_log(self, span: Span) -> bool:
        with suppress(OSError):
            line = self._log.read(span.last_offset, span.end.offset - span.last_offset)
            return digest(line) == span.last_digest
        return False

    def _check_signed(self, chunk: Chunk) -> None:
        point, span = self._point, chunk.span
        if span.start.length < point.length <= span.end.length:
            for seq, line in self._lines(chunk, [point.length - span.start.length - 1]):
                if _decode_line(line).hash != point.head:
                    raise Corrupt(f"record {seq} is not the one that the checkpoint signed")

    def _scan(self, draft: Draft) -> bool:
        """Whether that has filled it."""
        self._log = self._store.segments()
        chain, room = replace(draft.end), CHUNK_RECORDS - draft.end.length % CHUNK_RECORDS
        lines, again = tee(self._log.lines(chain.offset))
        try:
            for record in islice(chain.follow(lines, self._point), room):
                draft.add(next(again), _decode(record))
                draft.end, room = Chain(chain.length, chain.head, chain.offset), room - 1
        except DecodeError as error:
            raise Corrupt(f"record {chain.length} is of a later release: {error}") from None
        except OSError as error:
            raise _unreadable(chain.length + 1, error) from None
        return not room

    def _column(self, chunk: Chunk, name: str) -> Column:
        if chunk.draft:
            return chunk.draft.column(name)
        if name not in chunk.columns:
            if (found := self._shelf.column(chunk.span, name)) is not None:
                chunk.columns[name] = found
            else:
                self._scan(draft := Draft(chunk.span.start))
                if draft.end != chunk.span.end:
                    raise Corrupt(f"record {draft.end.length} changed while it was being read")
                chunk.columns = draft.columns()
                self._shelf.put(chunk.span, chunk.columns)
        return chunk.columns[name]

    def _lines(self, chunk: Chunk, places: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        if not places:
            return
        offsets, digests = self._column(chunk, "offsets"), self._column(chunk, "digests")
        log, seq = self._log, chunk.span.start.length + 1
        try:
            for n, run in groupby(places, lambda place: bisect_right(log.starts, offsets[place])):
                with log.path(start := log.starts[n - 1]).open("rb", buffering=0) as file:
                    for place in run:
                        seq, offset = chunk.span.start.length + place + 1, offsets[place]
                        line = os.pread(file.fileno(), offsets[place + 1] - offset, offset - start)
                        if digest(line) != digests[place]:
                            raise Corrupt(f"record {seq} is changed, missing or out of place")
                        yield seq, line
        except OSError as error:
            raise _unreadable(seq, error) from None


def _unreadable(seq: int, error: OSError) -> Corrupt:
    return Corrupt(f"record {seq} cannot be read, or was retired just now: {error}")
