"""A page table in the ledger: one entry with all of it, and one for each change since. No I/O.

Entries are numbered from 0, and the numbers are used again once a new whole has been written. Each
names the version of the whole that it follows, which is how those left from before are told apart.
"""

from collections.abc import Iterable

from msgspec import Struct, json
from msgspec.structs import replace

from hkos.abi.core import Value
from hkos_fastpath.context.paging.slots import Slot
from hkos_fastpath.context.requests import Image, Mapping
from hkos_fastpath.context.space import Space

FEW_CHANGES = 64


class _Entry(Struct, frozen=True):
    follows: int
    image: Image


class Journal:
    def __init__(self, scratch: str, task: str) -> None:
        self.prefix = f"{scratch}ctx/tables/{task}/"
        self._whole = self._changes = 0
        self._mappings: dict[str, Mapping] = {}
        self._slots: dict[str, Slot] = {}
        self._marked_phase = -1

    def recover(self, entries: Iterable[Value]) -> Image:
        """From the entries under `prefix`, in the order of their keys."""
        last = Image()
        for value in entries:
            entry = json.decode(value.json or b"", type=_Entry)
            if entry.follows != self._whole:
                break
            self.wrote(value.version)
            self._heed(last := entry.image)
        mappings, slots = [*self._mappings.values()], [*self._slots.values()]
        return replace(last, mappings=mappings, slots=slots, removed=[])

    def due(self, space: Space) -> tuple[str, bytes] | None:
        """The key and value to write, if the table has changed in more than its counts of use."""
        now = space.image()
        change = replace(
            now,
            mappings=[m for m in now.mappings if m is not self._mappings.get(m.name)],
            slots=[slot for slot in now.slots if slot is not self._slots.get(slot.name)],
            removed=[*self._mappings.keys() - space.mappings.keys()],
        )
        moved = any(_place(slot) != _place(self._slots.get(slot.name)) for slot in change.slots)
        announced = now.marked and now.phase != self._marked_phase
        if not (change.mappings or change.removed or moved or announced):
            return None
        self._heed(change)
        if self._changes >= max(FEW_CHANGES, len(now.mappings)):
            self._whole = self._changes = 0
        entry = _Entry(self._whole, change if self._whole else now)
        return f"{self.prefix}{self._changes:06}", json.encode(entry)

    def wrote(self, version: int) -> None:
        self._whole, self._changes = self._whole or version, self._changes + 1

    def _heed(self, change: Image) -> None:
        self._mappings |= {mapping.name: mapping for mapping in change.mappings}
        self._slots |= {slot.name: slot for slot in change.slots}
        self._marked_phase = change.phase if change.marked else -1
        for name in change.removed:
            del self._mappings[name], self._slots[name]


def _place(slot: Slot | None) -> object:
    return slot and (slot.resident, slot.loaded, slot.pinned_until, slot.prefetched, slot.outdated)
