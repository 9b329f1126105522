"""Which keys sealed a task's payloads, or the versions of a key of memory.

The log says so, until its records are retired. Their keys stay, and so may some payloads, so each
retirement leaves a register of them in the key store.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec import Struct, json

from hkos.abi import records as ev
from hkos.abi.core import HOST_SLOT
from hkos.home import Home
from hkos_tcb import disk
from hkos_tcb.ledger import Entry, Ledger
from hkos_tcb.snapshots import Snapshot
from hkos_tcb.store import Store

_TASK = re.compile(rb'"(t-[^"\\]+)"')


class Claim(Struct, frozen=True, array_like=True):
    task: str
    slot: int
    root: str = ""
    """Only a task's start says which tree it is in. A conversation of one request has none."""
    key: str = ""
    """If set, the slot is this key of memory's, and no task's."""


class Tree(Struct):
    tasks: list[str]
    """The root comes first."""
    slots: set[int]


class Line(Struct):
    seq: int
    record: ev.Record


def claims(record: ev.Record) -> Iterator[Claim]:
    if isinstance(record.event, ev.TaskStarted):
        task = record.event.task
        yield Claim(task.id, task.slot, [*task.ancestors, task.id][0])
    elif record.task:
        key = record.event.key if isinstance(record.event, ev.Wrote) else ""
        for references in record.sealed.values():
            for slot in {*map(ev.slot_of, references)} - {HOST_SLOT}:
                yield (
                    Claim("", slot, key=key) if key and key[0] != "~" else Claim(record.task, slot)
                )


def register(home: Home, length: int, retired: Iterable[Claim]) -> None:
    lines = (json.encode(claim) + b"\n" for claim in retired)
    disk.replace(home.keys / f"{length:016}.register", b"".join(lines))


def tree(home: Home, task: str) -> Tree | None:
    """The whole tree that `task` is in, since its tasks share a key."""
    needle = json.encode(task.encode(errors="replace").decode())
    own = [claim for claim in _search(home, lambda line: needle in line) if claim.task == task]
    if not (task and own):
        return None
    root = max(claim.root for claim in own) or task
    tasks, slots, needle = {root: None}, set[int](), json.encode(root)

    def mentions(line: bytes) -> bool:
        others = len(tasks) > 1 and any(id.decode() in tasks for id in _TASK.findall(line))
        return others or needle in line

    for claim in _search(home, mentions):
        if claim.root == root or claim.task in tasks:
            tasks[claim.task] = None
            slots.add(claim.slot)
    return Tree(list(tasks), slots)


def memory(home: Home, state: Snapshot) -> dict[str, set[int]]:
    """The slots of each key that there has been. One that is emptied and filled gets another."""
    slots = defaultdict[str, set[int]](set)
    for claim in _search(home, lambda line: line.startswith(b'["",') or b'"Wrote"' in line):
        if claim.key:
            slots[claim.key].add(claim.slot)
    for key in (key for key in state.ledger.entries if key[0] != "~"):
        slots[key].update(
            ev.slot_of(e.reference) for e in versions(state.ledger, key) if e.reference
        )
    return dict(slots)


def versions(ledger: Ledger, key: str) -> list[Entry]:
    return [*ledger.history.get(key, ()), ledger.entries[key]] if key in ledger.entries else []


def records(home: Home, wanted: Callable[[bytes], bool]) -> Iterator[ev.Record]:
    """Those whose lines are wanted. Nothing is verified, so a damaged log gives what it can."""
    for line in filter(wanted, Store(home).segments().lines()):
        with suppress(ValueError):
            yield json.decode(line, type=Line).record


def _search(home: Home, wanted: Callable[[bytes], bool]) -> Iterator[Claim]:
    for path in sorted(home.keys.glob("*.register")):
        with path.open("rb") as file:
            yield from (json.decode(line, type=Claim) for line in filter(wanted, file))
    for record in records(home, wanted):
        yield from claims(record)
