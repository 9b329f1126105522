"""Eviction policies. A policy scores a page: the lowest goes, and of equals the longest unused.

It is never asked about a pinned page and chooses no page itself, so it cannot break a rule.
"""

import math
from collections.abc import Callable

from msgspec import Struct

from hkos_fastpath.context.paging.locality import SPAN
from hkos_fastpath.context.paging.slots import Now, Slot


class Policy(Struct, frozen=True):
    name: str
    score: Callable[[Slot, Now], float]
    drifts: bool = True
    """Whether a score can change while its page does not."""
    second_chance: bool = False
    """Whether a page that was used since it was queued is queued again, in place of going."""
    sweeps: bool = False
    """Whether pages outside the working set go as soon as the context is nearly full."""


class Utility(Struct, frozen=True):
    """The weights of the terms, each of which runs from 0 to 1.

    No term is for dirty pages: writes go through to the ledger, so there are none.
    """

    recency: float = 1
    frequency: float = 0.25
    phase: float = 0.25
    importance: float = 0.5
    size: float = 0.1
    risk: float = 0.1

    def __call__(self, page: Slot, now: Now) -> float:
        if now.thrashing:  # Counts and phases say little of pages that never get to stay.
            return page.used
        return (
            self.recency * math.exp((page.used_step - now.step) / SPAN)
            + self.frequency * page.uses / (page.uses + 4)
            + self.phase * (page.phase == now.phase)
            + self.importance * page.importance
            - self.size * min(1, 16 * page.tokens / now.target)
            - self.risk * page.tainted
        )


def weighted_lru(page: Slot, now: Now) -> float:
    return 0.5 / (now.step - page.used_step + 1) + 0.5 * page.importance


UTILITY = Policy("utility", Utility(), sweeps=True)
LRU = Policy("lru", lambda page, _: page.used, drifts=False)
BUILT_IN = {
    policy.name: policy
    for policy in (
        UTILITY,
        Policy("weighted-lru", weighted_lru),
        LRU,
        Policy("fifo", lambda page, _: page.loaded, drifts=False),
        Policy("lfu", lambda page, _: page.uses, drifts=False),
        Policy("clock", lambda page, _: page.queued, drifts=False, second_chance=True),
    )
}
