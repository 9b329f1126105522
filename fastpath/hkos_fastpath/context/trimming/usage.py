"""Tells the pager how a conversation has used its results, and asks it which of them must go.

An agent that knows nothing of paging never says what it has read. Its calls do: one that writes a
name which few results hold has used those results.
"""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from hkos_fastpath.context.paging.locality import Locality
from hkos_fastpath.context.paging.pager import State
from hkos_fastpath.context.paging.slots import Slot
from hkos_fastpath.context.paging.tally import Meter
from hkos_fastpath.context.paging.tuning import Tuning
from hkos_fastpath.context.trimming.conversation import Called, Entry, Result
from hkos_fastpath.context.trimming.names import names_in

FEW = 3
"""A name that more results hold says nothing of which one was read."""


class Usage:
    def __init__(self, entries: list[Entry], shown: Mapping[str, str], tuning: Tuning) -> None:
        """`shown` has, by handle, what the model sees of each result that may go."""
        self._tuning, self._step = tuning, 0
        self._slots: dict[str, Slot] = {}
        holders: defaultdict[str, list[str]] = defaultdict(list)
        latest: dict[Called, str] = {}
        for tick, entry in enumerate(entries, 1):
            if isinstance(entry, Called):
                # Calls that are made together are one step.
                self._step += tick == 1 or not isinstance(entries[tick - 2], Called)
                held = (holders.get(name, ()) for name in names_in(entry.arguments))
                for handle in {handle for some in held if len(some) <= FEW for handle in some}:
                    self._use(self._slots[handle], tick)
            elif isinstance(entry, Result):
                if earlier := latest.pop(entry.call, None):  # The same call has a newer answer.
                    self._slots[earlier] = replace(self._slots[earlier], importance=0)
                if (handle := entry.handle) in shown:
                    latest[entry.call] = handle
                    self._use(Slot(handle, 0, resident=True, loaded=tick, queued=tick), tick)
                    for name in names_in(shown[handle]):
                        holders[name].append(handle)
        # The latest fold is all that the model has of how it got here.
        for fold in [e.handle for e in entries if isinstance(e, Result) and e.is_fold][-1:]:
            if fold in self._slots:
                self._use(replace(self._slots[fold], importance=1), len(entries))

    def idle(self, handle: str) -> int:
        """The steps since it came or was last used."""
        return self._step - self._slots[handle].used_step

    def staying(self, pages: Mapping[str, int], room: int) -> dict[str, int]:
        """Of pages of these sizes, by handle, those that the pager keeps in `room`."""
        # One that cannot stay must not take all the colder ones with it.
        staying = {name: size for name, size in pages.items() if size <= room}
        if slots := [replace(self._slots[h], tokens=size) for h, size in staying.items() if size]:
            state = State(slots, Locality(self._step), Meter(), room)
            for name in self._tuning.pager(room).restore(state):
                del staying[name]
        return staying

    def _use(self, slot: Slot, tick: int) -> None:
        self._slots[slot.name] = replace(slot, used=tick, used_step=self._step, uses=slot.uses + 1)
