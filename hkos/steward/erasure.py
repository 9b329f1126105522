"""Destroys the keys of a task's tree. Its records stay, and say nothing more of their payloads."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from msgspec import Struct

from hkos import operator
from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Unavailable
from hkos.home import Home
from hkos.steward import lineage, orders
from hkos.supervisor import status
from hkos_tcb.snapshots import Snapshot
from hkos_tcb.vault import SLOT_BYTES, Vault

REPLACED, UNPACKED = "replaced", "unpacked"
"""In the state folder: what each restore set aside, and a backup on its way in."""

EFFECTS_S = 30
NOTES_S = 0.25
"""For the records of calls that were cut short to reach the core."""


class Erasure(Struct, frozen=True):
    tasks: list[str]
    slots: list[int]
    """The keys that are still there to destroy."""
    live: list[str]
    holds: list[str]
    """These are cancelled."""
    running: list[str]
    doubts: list[str]
    """These effects stay in doubt, and their arguments can no longer be shown."""
    memory: list[str]
    """Keys whose present value it wrote. They stay."""
    keys: list[str] = []
    """Keys of memory that go with it."""


def foresee(home: Home, task: str) -> Erasure:
    orders.flush(home)
    if not (tree := lineage.tree(home, task)):
        raise Invalid(f"the log has no task called {task}; see hkos audit log")
    return plan(orders.present(home), tree.tasks, intact(home, tree.slots))


def erase(home: Home, task: str) -> None:
    carry_out(home, lambda: foresee(home, task))


def carry_out(home: Home, look: Callable[[], Erasure]) -> None:
    """The caller is `orders.alone`."""
    found, deadline = look(), time.monotonic() + EFFECTS_S
    # What a call brings back later would be sealed under a new key, and so be missed.
    while found.live or (found.running and status.read(home)):
        if time.monotonic() > deadline:
            busy = ", ".join(found.running or found.live)
            raise Unavailable(f"nothing is erased, since {busy} is still running; try again later")
        for task in found.live:
            _end(home, task)
        time.sleep(NOTES_S)
        found = look()
    if found.slots:
        _wipe_copies(home, found.slots)
        scratch = [f"~{task}/*" for task in found.tasks]
        orders.declare(home, ev.Erased(found.slots, found.tasks, found.keys), found.keys + scratch)


def intact(home: Home, slots: Iterable[int]) -> list[int]:
    keys = Vault(home).keys
    return [slot for slot in sorted(slots) if any(keys.read(slot * SLOT_BYTES, SLOT_BYTES))]


def replaced(home: Home) -> list[Home]:
    return list(map(Home, sorted((home.root / REPLACED).glob("*"))))


def plan(state: Snapshot, tasks: list[str], slots: list[int], keys: Sequence[str] = ()) -> Erasure:
    ours, admission, doomed = set(tasks), state.admission, set(slots)
    holds, entries = admission.holds.live(time.time_ns()), state.ledger.entries
    written = (key for key, entry in entries.items() if entry.reference and entry.writer in ours)
    return Erasure(
        tasks,
        slots,
        live=[id for id, t in state.capabilities.tasks.items() if id in ours or t.slot in doomed],
        holds=[id for id, hold in holds.items() if hold.record.task in ours],
        running=[id for id, effect in admission.open.items() if effect.record.task in ours],
        doubts=[id for id, effect in admission.doubts.items() if effect.record.task in ours],
        memory=sorted({key for key in written if key[0] != "~"}.difference(keys)),
        keys=list(keys),
    )


def _end(home: Home, task: str) -> None:
    if status.read(home):
        with suppress(Invalid):  # It has just ended by itself, or with its parent.
            operator.ask(home, core.End(task, "erased"))
        return
    with orders.kernel_down(home):
        if task in (state := orders.present(home)).capabilities.tasks:
            orders.inscribe(home, [orders.ending(state, task, "erased")])


def _wipe_copies(home: Home, slots: list[int]) -> None:
    """A slot's number may mean another key in a log that forked, so its bytes must match."""
    keys = Vault(home).keys
    for copy in (Vault(each).keys for each in (*replaced(home), Home(home.root / UNPACKED))):
        for offset in (slot * SLOT_BYTES for slot in slots if slot * SLOT_BYTES < copy.size):
            if copy.read(offset, SLOT_BYTES) == keys.read(offset, SLOT_BYTES):
                copy.wipe(offset, SLOT_BYTES)
