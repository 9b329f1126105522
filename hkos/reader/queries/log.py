"""Questions about the records themselves."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from hkos.abi import records as ev
from hkos.reader.queries import Query
from hkos_userland.forensics.reader import Checkpoint
from hkos_userland.forensics.timeline import describe
from hkos_userland.forensics.view import View


class Entry(Struct, frozen=True):
    seq: int
    record: ev.Record
    detail: str
    payloads: dict[str, Any]


class Log(Query[Entry], frozen=True):
    task: str | None = None
    agent: str | None = None
    described: bool = False
    opened: bool = False

    def rows(self, view: View) -> Iterator[Entry]:
        for seq, record in view.records():
            if self.task in (None, record.task) and self.agent in (None, record.agent):
                detail = describe(record, view.payloads) if self.described else ""
                yield Entry(seq, record, detail, view.payloads(record) if self.opened else {})


class LastCheckpoint(Query[Checkpoint], frozen=True):
    def rows(self, view: View) -> Iterator[Checkpoint]:
        yield view.checkpoint()
