"""What `hkos audit export` asks."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.reader.queries import Query
from hkos_userland.forensics.bundle.trees import tasks_behind
from hkos_userland.forensics.report import Facts, gather
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View


class Exported(Struct, frozen=True):
    seq: int
    record: ev.Record
    payloads: dict[str, Any] | None


class Export(Query[Exported], frozen=True):
    subjects: list[str]
    selection: Selection
    opened: bool

    def rows(self, view: View) -> Iterator[Exported]:
        for seq, record in view.records(_narrowed(view, self.subjects, self.selection)):
            yield Exported(seq, record, view.payloads(record) if self.opened else None)


class Report(Query[Facts], frozen=True):
    subjects: list[str]
    selection: Selection

    def rows(self, view: View) -> Iterator[Facts]:
        yield gather(view, self.subjects, _narrowed(view, self.subjects, self.selection))


def _narrowed(view: View, subjects: list[str], selection: Selection) -> Selection:
    if not subjects:
        return selection
    tasks = tasks_behind(view, subjects)
    both = tasks if selection.tasks is None else tasks.intersection(selection.tasks)
    return replace(selection, tasks=tuple(both))
