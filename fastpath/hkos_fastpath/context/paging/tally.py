"""What the pager counts, and the statistics that follow from it."""

from typing import get_args

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from hkos_fastpath.context.paging.slots import Fault

THRASHED_BELOW = 0.5
HISTORY = 100
"""The most steps that can be asked about apart from the rest."""


class Tally(Struct, omit_defaults=True, gc=False):
    """Of one step, or the sum of many. Stored, so fields are never renamed."""

    steps: int = 0
    uses: int = 0
    hits: int = 0
    compulsory: int = 0
    capacity: int = 0
    conflict: int = 0
    semantic: int = 0
    stale: int = 0
    silent: int = 0
    rated_steps: int = 0
    """Those that used a page, and so have a hit rate."""
    thrashed_steps: int = 0
    effective: float = 0
    pollution: float = 0
    sent_tokens: int = 0
    loaded_tokens: int = 0
    loads: int = 0
    evictions: int = 0
    safety_events: int = 0

    @property
    def faults(self) -> dict[Fault, int]:
        return {kind: getattr(self, kind) for kind in get_args(Fault)}

    def count(self, fault: Fault | None) -> None:
        self.uses += 1
        setattr(self, fault or "hits", getattr(self, fault or "hits") + 1)


class Meter(Struct):
    open: Tally = field(default_factory=Tally)
    """Of the step under way."""
    closed: Tally = field(default_factory=Tally)
    history: list[Tally] = []
    prompted: int = 0
    """The tick at which the last step ended."""

    def close(self, resident_tokens: int, live_tokens: int, tick: int) -> float | None:
        """End a step, and give its hit rate. Live tokens are pinned, or in the working set."""
        step, hit_rate = self.open, None
        step.steps, step.sent_tokens = 1, resident_tokens
        step.pollution = (resident_tokens - live_tokens) / (resident_tokens or 1)
        if step.uses:
            hit_rate = step.hits / step.uses
            step.rated_steps, step.thrashed_steps = 1, int(hit_rate < THRASHED_BELOW)
            step.effective = hit_rate * (1 - step.pollution)
        self.open, self.closed, self.prompted = Tally(), _sum(self.closed, step), tick
        self.history = [*self.history[1 - HISTORY :], step]
        return hit_rate

    def total(self, last_steps: int | None) -> Tally:
        """With the step under way."""
        if last_steps is None:
            return _sum(self.closed, self.open)
        return _sum(*self.history[max(0, len(self.history) - last_steps) :], self.open)

    def copy(self) -> "Meter":
        return replace(self, open=replace(self.open))  # Nothing else is changed in place.


def _sum(*tallies: Tally) -> Tally:
    return Tally(*map(sum, zip(*map(astuple, tallies), strict=True)))


class Stats(Struct, frozen=True):
    """The fields up to `tally` are of this moment. A rate of nothing is 0."""

    policy: str
    step: int
    phase: int
    thrashing: bool
    window: int
    target: int
    pages: int
    resident_pages: int
    resident_tokens: int
    pinned_tokens: int
    working_set_tokens: int
    tally: Tally

    @property
    def utilization(self) -> float:
        return self.resident_tokens / self.target

    @property
    def hit_rate(self) -> float:
        return self.tally.hits / (self.tally.uses or 1)

    @property
    def fault_rate(self) -> float:
        return (self.tally.uses - self.tally.hits) / (self.tally.uses or 1)

    @property
    def effective_hit_rate(self) -> float:
        return self.tally.effective / (self.tally.rated_steps or 1)

    @property
    def pollution(self) -> float:
        return self.tally.pollution / (self.tally.steps or 1)

    @property
    def thrash_rate(self) -> float:
        return self.tally.thrashed_steps / (self.tally.rated_steps or 1)
