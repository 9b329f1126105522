"""Lets old segments leave the state folder.

1. The records that are to go are verified, and folded into a snapshot at their very end.
2. They are copied to the archive, if there is one, with their payloads.
3. `Retired` is declared and signed, and a note of what is left to do is written.
4. The log's segments are removed, oldest first. That snapshot is now the log's beginning.
5. Old payload segments are thinned to what is still referred to, and the note is removed.

Up to the note, a crash has changed nothing that matters. After it, the next round finishes.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

from msgspec import Struct, json

from hkos.abi import records as ev
from hkos.home import Home
from hkos.steward import ageing, archive, lineage, orders, snapshotting, sparse
from hkos_tcb import disk, snapshots
from hkos_tcb.chain import Chain, Corrupt
from hkos_tcb.store import Store
from hkos_tcb.vault import Vault
from hkos_userland.forensics.beginning import beginning

SLICES = 8
"""A segment spans at most this part of the retention, so no record outstays it by much more."""

_SPAN = re.compile(rb'"\d+:(\d{1,19}):(\d{1,19}):[0-9a-f]{32}')
"""Where a reference points, in any JSON. Text that only looks like one can but keep more."""


class Retirement(Struct, frozen=True):
    length: int
    log_end: int
    payloads_end: int
    """Segments that begin before these offsets go, or are thinned."""


def apply(home: Home, age_ns: int, folder: Path | None) -> None:
    ageing.close_segments(home, age_ns // SLICES)
    if length := ageing.due(home, age_ns):
        retire(home, length, folder)


def retire(home: Home, length: int, folder: Path | None) -> None:
    """`length` is from `ageing.due`. The caller is `orders.alone`, and has called `finish`."""
    store, log, payloads = Store(home), Store(home).segments(), Vault(home).payloads
    store.chain, claims, reach = beginning(home, log)[0], dict[lineage.Claim, None](), 0
    for record in store.records():
        claims |= dict.fromkeys(lineage.claims(record))
        reach = max([reach, *(end for _, end in _spans(json.encode(record.sealed)))])
        if store.chain.length == length:
            break
    home.snapshots.mkdir(0o700, exist_ok=True)
    snapshots.take(home, length)
    if (end := snapshots.load(Store(home), length).chain) != store.chain:
        raise Corrupt(f"the snapshot of {length} records does not agree with the log")
    if end.offset not in log.starts:
        raise Corrupt(f"the segment after record {length} is not named for its place")
    # The segment that is being written stays whole, until a later retirement.
    closed = min(reach, max(payloads.starts, default=0))
    plan = Retirement(length, end.offset, closed)
    if folder:
        files = [*_before(log, plan.log_end), *_before(payloads, plan.payloads_end)]
        archive.deposit(home, folder, files, end)
    lineage.register(home, length, claims)
    orders.declare(home, ev.Retired(length))
    disk.replace(snapshotting.note(home), json.encode(plan))
    finish(home)


def finish(home: Home) -> None:
    if not (note := snapshotting.note(home)).exists():
        return
    plan, store = json.decode(note.read_bytes(), type=Retirement), Store(home)
    base = snapshots.load(store, plan.length)
    if base.chain.length != plan.length:
        raise Corrupt(f"the snapshot that stands for {plan.length} retired records is damaged")
    for segment in _before(store.segments(), plan.log_end):
        segment.unlink()
        disk.sync(home.audit)  # So that what is left never has a gap.
    for length, path in snapshotting.listed(home).items():
        if length < plan.length:
            path.unlink()
    if plan.payloads_end:
        _thin_payloads(home, base, plan.payloads_end)
    note.unlink()
    disk.sync(home.snapshots)


def _thin_payloads(home: Home, base: snapshots.Snapshot, before: int) -> None:
    """Any later state is the base's and the kept records', so these two name all that is needed."""
    # No seal after `Retired` names an old payload. One from before has its record after this.
    orders.flush(home)
    payloads = Vault(home).payloads
    ends = {start: end for start, end in pairwise(payloads.starts) if start < before}
    starts, limit = list(ends), max(ends.values(), default=0)
    wanted: dict[int, set[sparse.Span]] = {start: set() for start in starts}
    for text in chain([json.encode(base)], _records_after(home, base.chain)):
        for at, end in _spans(text):
            if at < limit and (index := bisect_right(starts, at)):
                start = starts[index - 1]
                wanted[start].add((at - start, end - start))
    for start, spans in wanted.items():
        _keep_only(payloads.path(start), sorted(spans))
    disk.sync(home.payloads)


def _keep_only(segment: Path, spans: list[sparse.Span]) -> None:
    size = segment.stat().st_size
    unwanted = list(sparse.gaps(spans, size))
    if not spans:
        segment.unlink()
    elif not all(sparse.is_blank(data) for _, data in sparse.pieces(segment, unwanted)):
        sparse.write(segment, size, sparse.pieces(segment, sparse.gaps(unwanted, size)))


def _records_after(home: Home, position: Chain) -> Iterator[bytes]:
    point, log = Store(home).checkpoint(), Store(home).segments()
    return position.follow(log.lines(position.offset), point)


def _spans(text: bytes) -> Iterator[sparse.Span]:
    return ((int(at), int(at) + int(size)) for at, size in _SPAN.findall(text))


def _before(stream: disk.Segments, offset: int) -> list[Path]:
    return [stream.path(start) for start in stream.starts if start < offset]
