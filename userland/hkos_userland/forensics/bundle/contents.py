"""Chooses what goes into a bundle: its tasks' records, and what `apply` needs to follow them."""

from collections.abc import Iterable, Iterator
from typing import Any

from hkos.abi import records as ev
from hkos_tcb.snapshots import Snapshot
from hkos_userland.forensics.causes.lookups import WRITES, version_of
from hkos_userland.forensics.selection import Numbered, Selection, is_scan
from hkos_userland.forensics.source import Source

POLICIES = ("Booted", "Reloaded")
HOST_WIDE = (*POLICIES, "Stopped", "Attached", "Retired")
LEDGER = ("Wrote", "Checkpointed", "Restored")


class Contents:
    """Of the records that follow `before`, up to `last`."""

    def __init__(self, source: Source, tasks: set[str], before: Snapshot, last: int) -> None:
        self._source, self._first, self._last = source, before.chain.length + 1, last
        self.tasks = tasks
        self._earlier = [task for id, task in before.capabilities.tasks.items() if id in tasks]
        self.own = dict(self._find(tasks=tuple(tasks)))
        self.records = dict(self.own)
        self.marks = {mark for record in self.own.values() for mark in marks_of(record)}
        self._add_effects()
        self._add_memory()
        self._add_keys()
        self._add_surroundings()
        self.records = dict(sorted(self.records.items()))

    def events(self) -> list[ev.AnyEvent]:
        return [record.event for record in self.records.values()]

    def _find(self, **wanted: Any) -> Iterator[Numbered]:
        return self._source.records(Selection(first=self._first, last=self._last, **wanted))

    def _add_effects(self) -> None:
        """A hold and an idempotency key are the agent's, so another task may share them."""
        others = {
            record.call: marks_of(record)
            for agent in {record.agent for record in self.own.values()}
            for _, record in self._find(agent=agent, kinds=("Held", "Reserved"))
            if record.task not in self.tasks and _outlives_its_task(record.event)
        }
        calls: list[str] = []
        while linked := [call for call, its in others.items() if not self.marks.isdisjoint(its)]:
            calls += linked
            self.marks.update(*map(others.pop, linked))
        kinds = ("Held", "Ruled", "Reserved", "Dispatched", "Settled", "Resolved", "Delivered")
        self.records.update(self._find(calls=tuple(calls), kinds=kinds))

    def _add_memory(self) -> None:
        """Each write that was read. For a restore, also all that says what it put back."""
        wanted: dict[str, set[int]] = {}
        for event in self.events():
            if isinstance(event, ev.Read) and event.version and not is_scan(event):
                wanted.setdefault(event.key, set()).add(event.version)
        for key, versions in wanted.items():
            for seq, record in self._find(key=key, kinds=(*WRITES, "Cleared")):
                if version_of(record, key) in versions:
                    self.records[seq] = record
        # Which values come back depends on every write to the agent's own memory since.
        restores = (each for each in self.records.items() if isinstance(each[1].event, ev.Restored))
        for agent, last in {record.agent: seq for seq, record in sorted(restores)}.items():
            self.records.update(
                (seq, record)
                for seq, record in self._find(agent=agent, kinds=LEDGER)
                if seq <= last and not _is_shared(record)
            )

    def _add_keys(self) -> None:
        keys = {task.key for task in self._earlier}
        keys |= {event.task.key for event in self.events() if isinstance(event, ev.TaskStarted)}
        for seq, record in list(self._find(kinds=("KeyCreated", "KeyRevoked"))):
            match record.event:
                case ev.KeyCreated(key=key) if key in keys:
                    self.records[seq] = record
                case ev.KeyRevoked(key=key, tasks=ended) if key in keys:
                    self.records[seq] = record
                    self.records.update(self._find(tasks=tuple(ended), kinds=("TaskStarted",)))

    def _add_surroundings(self) -> None:
        begins = min((seq for seq, record in self.records.items() if record.task), default=0)
        host_wide = list(self._find(kinds=HOST_WIDE))
        policies = (seq for seq, record in host_wide if type(record.event).__name__ in POLICIES)
        in_force = max((seq for seq in policies if seq < begins and not self._earlier), default=0)
        self.records.update(each for each in host_wide if each[0] >= in_force)

        levels = {level for event in self.events() for level in levels_of(event)}
        tools = {getattr(event, "tool", None) for event in self.events()}
        slots = {ev.slot_of(each) for r in self.records.values() for each in references(r)}
        kinds = ("Granted", "Pinned", "Suspended", "Erased", "Recovered", "Reconciled")
        for seq, record in self._find(kinds=kinds):
            match record.event:
                case ev.Granted(level=level) if level not in levels:
                    pass
                case ev.Pinned(tool=tool) | ev.Suspended(tool=tool) if tool not in tools:
                    pass
                case ev.Erased(slots=erased) if slots.isdisjoint(erased):
                    pass
                case _:
                    self.records[seq] = record


def references(record: ev.Record) -> Iterator[str]:
    return (reference for parts in record.sealed.values() for reference in parts)


def marks_of(record: ev.Record) -> set[str]:
    """What ties it to holds and effects, in whichever task they were."""
    match record.event:
        case ev.Held(fingerprint=fingerprint):
            return {record.call, fingerprint}
        case ev.Reserved(fingerprint=fingerprint, key=key, approval=approval):
            return {record.call, key or "", approval, fingerprint if approval else ""} - {""}
        case ev.Refused(fingerprint=fingerprint, key=key):
            return {fingerprint, key or ""} - {""}
        case ev.Repeated(effect=effect):
            return {effect}
    return set()


def levels_of(event: ev.AnyEvent) -> Iterable[str]:
    match event:
        case ev.Reserved(limits=limits) | ev.Held(limits=limits) | ev.Leased(limits=limits):
            return limits
        case ev.TaskStarted(task=task):
            return [level for limits in task.limits.values() for level in limits]
    return ()


def _outlives_its_task(event: ev.AnyEvent) -> bool:
    return not isinstance(event, ev.Reserved) or bool(event.key or event.approval)


def _is_shared(record: ev.Record) -> bool:
    own = f"{record.domain}/{record.agent}/"
    return isinstance(record.event, ev.Wrote) and not record.event.key.startswith(own)
