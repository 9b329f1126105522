"""How things stood at an earlier moment."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from hkos.abi.tasks import Task
from hkos.reader.queries import Query
from hkos_userland.forensics.balances import Balance
from hkos_userland.forensics.view import View


class Remembered(Struct, frozen=True):
    key: str
    version: int
    writer: str
    labels: list[str]
    value: Any


class Then(Struct, frozen=True):
    seq: int
    at_ns: int
    whole: bool
    """False for a bundle, which knows only what its own tasks did."""
    tasks: list[Task]
    budgets: list[Balance]
    held: list[str]
    in_doubt: list[str]
    memory: list[Remembered]


class StateAt(Query[Then], frozen=True):
    """After the record `seq`, or else at the time `at_ns`."""

    seq: int | None = None
    at_ns: int = 0
    prefix: str = ""
    """Of the keys of memory that are wanted."""

    def rows(self, view: View) -> Iterator[Then]:
        seq, at_ns = view.moment(self.seq, self.at_ns)
        then = view.as_of(seq, at_ns)
        memory = [
            Remembered(key, entry.version, entry.writer, list(entry.labels), value)
            for key, entry, value in then.memory(self.prefix)
        ]
        waiting = [each.id for each in then.approvals()], [each.id for each in then.doubts()]
        yield Then(seq, at_ns, view.whole, then.tasks(), list(then.balances()), *waiting, memory)
