"""What happened after a backup was taken, as far as anything that survives can tell.

A state folder that a restore replaces may be damaged, so it is read without being verified. That
is safe, because it is believed only when it takes something away.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from hkos.abi import records as ev
from hkos.home import Home
from hkos.steward import erasure, lineage, sparse
from hkos.supervisor import witnesses
from hkos_policies.schema import WITNESS_TIMEOUT_S
from hkos_tcb.chain import Corrupt
from hkos_tcb.snapshots import Snapshot
from hkos_tcb.store import Store
from hkos_tcb.vault import SLOT_BYTES, Vault

_TAKINGS = re.compile(rb'"type":"(Erased|KeyRevoked|Rotated|Recovered|Booted)"')


class Aftermath(Struct):
    known: int = 0
    """How many records the longest surviving log of the same founding had signed."""
    erased: ev.Erased | None = None
    revoked: list[str] = []
    rotated: bool = False


class Testimony(Struct, frozen=True):
    """A witness that the restored log would not satisfy."""

    folder: str
    length: int = 0
    trouble: str = ""
    """Why it cannot be told how far this one has seen."""


def of_folders(backup: Home, state: Snapshot, survivors: list[Home]) -> Aftermath:
    """`state` is the backup's last."""
    found, tasks, slots = Aftermath(), dict[str, None](), set[int]()
    live, signers = {key.key for key in state.capabilities.keys.values()}, _signers(backup.witness)
    memory = lineage.memory(backup, state)
    for old in survivors:
        if related := _signers(old.witness)[:1] == signers[:1]:
            with suppress(OSError, Corrupt):
                found.known = max(found.known, Store(old).checkpoint().length)
        slots |= set(_destroyed(old, backup))
        restoring = False
        with suppress(OSError):
            for record in lineage.records(old, lambda line: bool(_TAKINGS.search(line))):
                match record.event:
                    case ev.Erased() as erased:
                        for task in (task for task in erased.tasks if task not in tasks):
                            tree = lineage.tree(backup, task)
                            if tree and erasure.intact(backup, tree.slots):
                                tasks |= dict.fromkeys(tree.tasks)
                                slots |= tree.slots
                        for key in erased.keys if related else ():
                            slots |= memory.get(key, set()) & set(erased.slots)
                            if not restoring:  # One that a restore repeats has the wrong time.
                                slots |= _used_before(state, key, record.at_ns)
                        restoring = False
                    case ev.Recovered() | ev.Booted() as event:
                        restoring = isinstance(event, ev.Recovered)
                    case ev.KeyRevoked(key=key) if key in live:
                        found.revoked.append(key)
                        live.remove(key)
                    case ev.Rotated(key=key) if related and key not in signers:
                        found.rotated = True
    if doomed := erasure.intact(backup, slots):
        gone = set(doomed)
        keys = [key for key, its in memory.items() if not gone.isdisjoint(its)]
        found.erased = ev.Erased(doomed, list(tasks), keys)
    return found


def of_witness(backup: Home, folder: Path) -> Testimony | None:
    try:
        point = witnesses.newest(folder)
        founder = witnesses.within(WITNESS_TIMEOUT_S, lambda: _signers(folder))[:1]
    except FileNotFoundError:
        return None
    except (OSError, Corrupt) as error:
        return Testimony(str(folder), trouble=str(error))
    if point is None:
        return None
    if founder != _signers(backup.witness)[:1]:
        return Testimony(str(folder), trouble="it is another log's")
    try:
        witnesses.check(backup, point)
    except Corrupt:
        return Testimony(str(folder), point.length)
    return None


def _used_before(state: Snapshot, key: str, erased_ns: int) -> set[int]:
    """By time, since slots differ in a log that forked. What was written anew since then stays."""
    older = (each for each in lineage.versions(state.ledger, key) if each.at_ns < erased_ns)
    return {ev.slot_of(each.reference) for each in older if each.reference}


def _signers(witness: Path) -> list[str]:
    try:
        return (witness / witnesses.KEYS).read_text().split()
    except (OSError, ValueError):
        return []


def _destroyed(old: Home, backup: Home) -> list[int]:
    """The key store shows an erasure even if its record is lost, unless the two have forked."""
    theirs, found = Vault(old).keys, []
    with suppress(OSError):
        for slot, ours in enumerate(_slots(backup)):
            if len(other := theirs.read(slot * SLOT_BYTES, SLOT_BYTES)) < SLOT_BYTES:
                break
            if sparse.is_blank(other) and slot:
                found.append(slot)
            elif other != ours and not sparse.is_blank(ours):
                return []
    return found


def _slots(home: Home) -> Iterator[bytes]:
    keys = Vault(home).keys
    return (keys.read(slot * SLOT_BYTES, SLOT_BYTES) for slot in range(keys.size // SLOT_BYTES))
