"""Which payloads a bundle holds, and which keys.

Only the keys of its own tasks go in. A memory key's slot also opens every other version, and slot 0
all that belongs to no task. What the incident saw under such a key is copied, payload by payload.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from hkos.abi import records as ev
from hkos.abi.core import HOST_SLOT
from hkos_tcb.ledger import Entry
from hkos_tcb.snapshots import Snapshot
from hkos_tcb.vault import SLOT_BYTES, Vault
from hkos_userland.forensics.bundle import lines
from hkos_userland.forensics.bundle.contents import Contents, references
from hkos_userland.forensics.bundle.opening import first_state
from hkos_userland.forensics.selection import is_scan
from hkos_userland.forensics.source import Gone, Source


def payloads(
    source: Source, vault: Vault, contents: Contents, inherited: Snapshot | None
) -> Iterator[lines.Line]:
    own = [record for record in contents.own.values() if not isinstance(record.event, ev.Wrote)]
    sealed = {each for r in own for each in references(r) if ev.slot_of(each) != HOST_SLOT}
    seen = {*_seen(contents, inherited), *_same_arguments(source, contents)}
    given = set[int]()
    for reference in sorted(sealed | seen):
        try:
            plain = source.plain(reference)
        except Gone as gone:
            yield lines.Lost(reference, gone.marker)
            continue
        if reference not in sealed:
            yield lines.Copy(reference, plain)
            continue
        slot, offset, size = map(int, reference.split(":")[:3])
        if slot not in given:
            given.add(slot)
            yield lines.Key(slot, vault.keys.read(slot * SLOT_BYTES, SLOT_BYTES))
        yield lines.Sealed(reference, vault.payloads.read(offset, size))


def _seen(contents: Contents, inherited: Snapshot | None) -> Iterator[str]:
    """What its tasks wrote, read or were answered with, and what was said of their calls."""
    state = first_state(inherited)
    ledger, admission = state.ledger, state.admission
    kept = chain(ledger.entries.values(), *ledger.history.values())
    values = {entry.version: _parts(entry) for entry in kept}
    results = {id: result for id, _, result in admission.done.values()}
    results |= {effect.record.call: effect.result for effect in admission.by_key.values()}
    for seq, record in contents.records.items():
        state.apply(record)
        found: list[str | None] = []
        match record.event:
            case ev.Wrote(version=version):
                found = values[version] = [*references(record)]
            case ev.Restored(checkpoint=id, versions=versions):
                values |= {n: _parts(ledger.get(key)) for key, n in versions.items()}
                found = [ledger.checkpoints[id].state.reference]
            case ev.Read(version=version) if not is_scan(record.event):
                found = values.get(version, [])
            case ev.Settled() | ev.Resolved():
                results[record.call] = record.sealed.get("result", [""])[0]
            case ev.Repeated(effect=effect):
                found = [results.get(effect)]
            case ev.Ruled() | ev.Pinned() | ev.Suspended():
                yield from references(record)
        if seq in contents.own:
            yield from filter(None, found)


def _parts(entry: Entry) -> list[str | None]:
    return [entry.reference, entry.about]


def _same_arguments(source: Source, contents: Contents) -> Iterator[str]:
    """Those of another task's hold or effect, where a task of the incident made the same call."""

    def arguments(own: bool) -> Iterator[tuple[str, bytes]]:
        for seq, record in contents.records.items():
            for reference in record.sealed.get("args", ()) if (seq in contents.own) == own else ():
                with suppress(Gone):
                    yield reference, source.plain(reference)

    if others := list(arguments(own=False)):
        asked = {plain for _, plain in arguments(own=True)}
        yield from (reference for reference, plain in others if plain in asked)
