"""What it takes to run a kernel: its tasks, keys and budgets, and what waits for a person."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.abi.policy import SCALE, Limits, Unit
from hkos.abi.syscalls import PRIORITIES
from hkos.abi.tasks import Task
from hkos.reader.queries import Query
from hkos_userland.forensics import pending, suspensions, usage
from hkos_userland.forensics.balances import Balance
from hkos_userland.forensics.explanation import Explanation
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View


class Launched(Struct, frozen=True):
    command: list[str] | None = None
    workspace: str | None = None


class Running(Struct, frozen=True):
    id: str
    parent: str | None
    agent: str
    domain: str
    state: Literal["running", "paused"]
    priority: str
    started_ns: int | None
    """None, like all that its first record would say, once that is retired."""
    tokens: int
    risk: float
    labels: list[str]
    uid: int | None
    """Who launched it, if it is a run."""
    launched: Launched


class Tasks(Query[tuple[list[Running], list[str]]], frozen=True):
    """The live tasks, and the agents that are in observe mode."""

    def rows(self, view: View) -> Iterator[tuple[list[Running], list[str]]]:
        tasks = view.tasks()
        live = Selection(tasks=tuple(task.id for task in tasks), kinds=usage.SPENDING)
        spent = usage.by_task(view.records(live))
        starts = {r.task: r for _, r in view.records(replace(live, kinds=("TaskStarted",)))}
        found = [
            Running(
                id=task.id,
                parent=task.ancestors[-1] if task.ancestors else None,
                agent=task.agent,
                domain=task.domain,
                state="paused" if task.paused else "running",
                priority=PRIORITIES[task.priority],
                started_ns=start.at_ns if start else None,
                tokens=spent[task.id]["tokens"],
                risk=spent[task.id]["risk"] / SCALE,
                labels=list(task.labels),
                uid=start.uid if start else None,
                launched=_launched(view, start),
            )
            for task in tasks
            for start in [starts.get(task.id)]
        ]
        yield found, view.observed()


class OneTask(Query[Task], frozen=True):
    id: str

    def rows(self, view: View) -> Iterator[Task]:
        if not (found := [task for task in view.tasks() if task.id == self.id]):
            raise Invalid(f"no live task is called {self.id}; see hkos ps")
        yield from found


class Key(Struct, frozen=True):
    id: str
    agent: str
    created_ns: int | None
    uid: int | None
    works: bool


class Keys(Query[Key], frozen=True):
    """But for those of runs, which nobody holds."""

    def rows(self, view: View) -> Iterator[Key]:
        keys = {key.key: (key, works) for key, works in view.keys() if not key.run}  # noqa: SIM118
        made = {
            record.event.key: (record.at_ns, record.uid)
            for _, record in view.records(Selection(kinds=("KeyCreated",)))
            if isinstance(record.event, ev.KeyCreated) and record.event.key in keys
        }
        for id, (key, works) in keys.items():
            created_ns, uid = made.get(id, (None, None))
            yield Key(id, key.agent, created_ns, uid, works)


class Balances(Query[Balance], frozen=True):
    def rows(self, view: View) -> Iterator[Balance]:
        return view.balances()


class Grantable(Query[Limits], frozen=True):
    unit: Unit

    def rows(self, view: View) -> Iterator[Limits]:
        view.unfiltered("add to a budget")
        yield view.levels(self.unit)


class Approvals(Query[pending.Approval], frozen=True):
    id: str | None = None

    def rows(self, view: View) -> Iterator[pending.Approval]:
        return view.approvals(self.id)


class Approvable(Query[tuple[pending.Approval, dict[str, int]]], frozen=True):
    id: str
    granting: bool

    def rows(self, view: View) -> Iterator[tuple[pending.Approval, dict[str, int]]]:
        found, short = view.before_ruling(self.id)
        if short and self.granting:
            view.unfiltered("add to a budget")
        yield found, short


class Doubts(Query[pending.Doubt], frozen=True):
    def rows(self, view: View) -> Iterator[pending.Doubt]:
        return view.doubts()


class Explain(Query[Explanation | None], frozen=True):
    record: str

    def rows(self, view: View) -> Iterator[Explanation | None]:
        yield view.explanation(self.record)


class Suspensions(Query[suspensions.Suspension], frozen=True):
    def rows(self, view: View) -> Iterator[suspensions.Suspension]:
        return view.suspensions()


def _launched(view: View, start: ev.Record | None) -> Launched:
    if start and start.uid is not None:
        with suppress(ValidationError):  # The launcher's own word, and it may be anything.
            return convert(view.payloads(start)["goal"], Launched)
    return Launched()
