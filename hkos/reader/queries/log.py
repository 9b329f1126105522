"""Questions about the records themselves."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.reader.queries import Query
from hkos_userland.forensics.selection import ALL, Selection
from hkos_userland.forensics.source import Checkpoint
from hkos_userland.forensics.timeline import describe
from hkos_userland.forensics.view import View

WAIT_S, LOOK_EVERY_S = 2, 0.1
"""A follower holds one of its user's few places at the reader, so it soon gives that up."""


class Entry(Struct, frozen=True):
    seq: int
    record: ev.Record
    detail: str
    payloads: dict[str, Any]


class Log(Query[Entry], frozen=True):
    selection: Selection = ALL
    described: bool = False
    opened: bool = False

    def rows(self, view: View) -> Iterator[Entry]:
        for seq, record in view.records(self.selection):
            detail = describe(record, view.payloads) if self.described else ""
            yield Entry(seq, record, detail, view.payloads(record) if self.opened else {})


class More(Query[Entry | int], frozen=True):
    """What `log` has after record `past`, waiting a little for some; then how far it has looked."""

    log: Log
    past: int = 0
    shown: tuple[int, int] | None = None
    """The number and time of a record that came earlier, to tell that this is the same log."""

    def rows(self, view: View) -> Iterator[Entry | int]:
        self._check(view)
        past, found, until = self.past, False, time.monotonic() + WAIT_S
        while True:
            signed, first = view.checkpoint().length, max(past + 1, self.log.selection.first or 0)
            rest = replace(self.log, selection=replace(self.log.selection, first=first))
            for entry in rest.rows(view):
                found = True
                yield entry
            past = max(past, signed)
            if found or time.monotonic() > until:
                break
            time.sleep(LOOK_EVERY_S)
        yield past

    def _check(self, view: View) -> None:
        seq, at_ns = self.shown or (0, 0)
        same = view.records(Selection(first=seq, last=seq))
        changed = seq > view.retired() and [each.at_ns for _, each in same] != [at_ns]
        if changed or (self.past > seq and self.past > view.checkpoint().length):
            raise Invalid(
                "the log is no longer the one that was being followed: a backup was restored, or"
                " your rights changed; follow it anew"
            )


class LastCheckpoint(Query[Checkpoint], frozen=True):
    def rows(self, view: View) -> Iterator[Checkpoint]:
        yield view.checkpoint()
