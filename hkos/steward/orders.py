"""Puts the owner's word on record: through the core, or in its place while the kernel is down."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec import json

from hkos import operator
from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Unavailable
from hkos.abi.tasks import Task
from hkos.home import Home
from hkos.supervisor import status
from hkos_tcb import chain, disk, snapshots
from hkos_tcb.store import Store
from hkos_tcb.vault import SLOT_BYTES, Vault

PATIENCE_S = 300


@contextmanager
def alone(home: Home) -> Iterator[None]:
    """While this is held, no other process takes a snapshot, retires, erases or copies."""
    home.run.mkdir(0o700, exist_ok=True)
    with _held(home, "steward", PATIENCE_S, "the steward is still at work; try again later"):
        yield


@contextmanager
def kernel_down(home: Home) -> Iterator[None]:
    with _held(home, "kernel", 1, f"a kernel is running in {home.root}; stop it with hkos down"):
        yield


def present(home: Home) -> snapshots.Snapshot:
    """The state after the log's last record."""
    state = snapshots.load(store := Store(home))
    for record in store.records():
        state.apply(record)
    return state


def flush(home: Home) -> None:
    """Returns once every record that the core has made or sealed for is on disk, and signed."""
    if status.read(home):
        operator.ask(home, core.Sign())


def declare(
    home: Home,
    event: ev.Erased | ev.Retired | ev.Reconciled | ev.Cleared,
    stale: Iterable[str] = (),
) -> None:
    """Returns once it is signed, and every copy of the `stale` keys of memory is dropped."""
    if status.read(home):
        operator.ask(home, core.Declare(event, list(stale)))
        operator.ask(home, core.Sign())
    else:
        with kernel_down(home):
            inscribe(home, [fact(event)])


def fact(event: ev.AnyEvent, task: Task | None = None) -> ev.Record:
    return ev.record(event, "", task, {}, time.time_ns(), os.getuid())


def ending(state: snapshots.Snapshot, task: str, reason: str) -> ev.Record:
    rights = state.capabilities
    return fact(ev.TaskEnded(rights.subtree(task), reason), rights.tasks[task])


def inscribe(home: Home, facts: Iterable[ev.Record]) -> None:
    """Append as the core would, in the same order of writes. No kernel may be running."""
    state, erased = snapshots.load(store := Store(home)), list[int]()
    for record in store.records():
        state.apply(record)
        erased += _erased(record)  # A crash may have come before the wipe.
    # After a clean stop, the next start must still find one.
    records = [*facts] if state.unclean else [*facts, fact(ev.Stopped())]
    for record in records:
        state.apply(record)
        erased += _erased(record)
    (log := store.segments()).trim(store.chain.torn_bytes)
    log.append(b"".join(store.chain.extend(json.encode(record)) for record in records))
    vault = Vault(home)
    for slot in erased:
        vault.keys.wipe(slot * SLOT_BYTES, SLOT_BYTES)
    for stream in (log, vault.payloads):
        if any(isinstance(record.event, ev.Retired) for record in records):
            stream.append(b"")
        stream.close()
    point = chain.sign(store.signer(), store.chain.length, store.chain.head)
    disk.replace(store.witness, json.encode(point) + b"\n")


def _erased(record: ev.Record) -> list[int]:
    return record.event.slots if isinstance(record.event, ev.Erased) else []


@contextmanager
def _held(home: Home, name: str, wait_s: float, refusal: str) -> Iterator[None]:
    if (lock := status.lock(home, name, wait_s=wait_s)) is None:
        raise Unavailable(refusal)
    try:
        yield
    finally:
        os.close(lock)
