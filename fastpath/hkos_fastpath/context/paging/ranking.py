"""The pages that may be evicted, in the order in which a policy would have them go.

To score every page at every step would cost milliseconds in a large context. So scores are kept in
a heap, and a step that evicts renews only those of the pages that changed, and the `RENEWED`
oldest. The order is exact up to that many pages, and at any size if scores do not drift.
"""

import heapq
import math
from copy import copy
from itertools import islice

from hkos_fastpath.context.paging.policies import LRU, Policy
from hkos_fastpath.context.paging.slots import Now, Slot

RENEWED = 128
Entry = tuple[bool, float, int, int, Slot]
"""Whether it was asked for, its score, its last use, and a number that no other entry has."""


class Ranking:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        """LRU, once the one that was given has failed."""
        self._unscored: dict[str, Slot] = {}
        self._scored: dict[str, Entry] = {}
        """Oldest first. An entry of the heap that is not here is void."""
        self._heap: list[Entry] = []
        self._entries = 0
        self._then: Now | None = None

    def add(self, slot: Slot) -> None:
        self._unscored[slot.name] = slot

    def discard(self, name: str) -> None:
        self._unscored.pop(name, None)
        self._scored.pop(name, None)

    def pop(self, now: Now) -> Slot | None:
        if self.policy.drifts and (then := self._then) and now != then:
            same_scale = (now.phase, now.thrashing) == (then.phase, then.thrashing)
            self._forget(RENEWED if same_scale else None)
        self._then = now
        try:
            self._score(now)
        except Exception:  # noqa: BLE001 - it may be anybody's code
            self.policy = LRU
            self._forget(None)
            self._score(now)
        while self._heap:
            slot = (entry := heapq.heappop(self._heap))[-1]
            if self._scored.get(slot.name) is entry:
                del self._scored[slot.name]
                return slot
        return None

    def copy(self) -> "Ranking":
        twin = copy(self)
        twin._unscored, twin._scored = self._unscored.copy(), self._scored.copy()
        twin._heap = self._heap.copy()
        return twin

    def _forget(self, oldest: int | None) -> None:
        for name in list(islice(self._scored, oldest)):
            self._unscored[name] = self._scored.pop(name)[-1]

    def _score(self, now: Now) -> None:
        if len(self._heap) > 2 * len(self._scored):
            self._heap = list(self._scored.values())
            heapq.heapify(self._heap)
        for name, slot in self._unscored.items():
            score = slot.loaded if slot.prefetched else self.policy.score(slot, now)
            if math.isnan(score):
                raise ValueError("a score must be a number")
            self._entries += 1
            self._scored[name] = not slot.prefetched, float(score), slot.used, self._entries, slot
            heapq.heappush(self._heap, self._scored[name])
        self._unscored.clear()
