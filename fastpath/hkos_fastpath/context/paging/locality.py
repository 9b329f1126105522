"""What the recent past says: the working set, the phase, and whether the pager thrashes."""

from itertools import takewhile
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

SPAN = 12
"""A page is in the working set for the step of its use, and this many more."""
RECENT, ENOUGH, THRASHING_BELOW = 20, 10, 0.35
"""The pager thrashes when its last 10 to 20 hit rates have a mean below 0.35."""
SLACK, ALARM, SETTLING = 0.25, 4, 0.1
"""Of the detector: the rise in the share of new pages that it ignores, the pages beyond that at
which it fires, and how fast its idea of the usual share follows."""


class Locality(Struct):
    step: int = 0
    phase: int = 0
    working: dict[str, int] = {}
    """The step of each page's last use, oldest first."""
    hit_rates: list[float] = []
    marked: bool = False
    """Phases are announced, and so are not guessed."""
    touched: int = 0
    novel: int = 0
    """Of the pages touched in this step, those from outside the working set."""
    usual_novelty: float = 1
    excess: float = 0

    @property
    def thrashing(self) -> bool:
        return len(self.hit_rates) >= ENOUGH and fmean(self.hit_rates) < THRASHING_BELOW

    def touch(self, name: str) -> None:
        last = self.working.pop(name, None)
        self.working[name] = self.step
        self.touched += last != self.step
        self.novel += last is None

    def advance(self, hit_rate: float | None) -> None:
        if hit_rate is not None:
            self.hit_rates = [*self.hit_rates, hit_rate][-RECENT:]
        if self.touched and not self.marked:
            self._detect(self.novel / self.touched)
        self.step, self.touched, self.novel = self.step + 1, 0, 0
        for name in list(takewhile(lambda n: self.working[n] < self.step - SPAN, self.working)):
            del self.working[name]

    def copy(self) -> "Locality":
        return replace(self, working=self.working.copy())

    def _detect(self, novelty: float) -> None:
        """A one-sided CUSUM: a phase begins when step after step turns to new pages."""
        self.excess = max(0, self.excess + self.touched * (novelty - self.usual_novelty - SLACK))
        self.usual_novelty += SETTLING * (novelty - self.usual_novelty)
        if self.excess > ALARM:
            # All is new at the start of a phase, and that must not begin another.
            self.phase, self.excess, self.usual_novelty = self.phase + 1, 0, 1
