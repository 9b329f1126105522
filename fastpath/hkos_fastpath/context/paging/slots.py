"""What the pager knows of a page and of the moment, which is all that a policy is told."""

from typing import Literal

from msgspec import Struct

Fault = Literal["compulsory", "capacity", "conflict", "semantic", "stale", "silent"]
Outdated = Literal["conflict", "stale"]
FOREVER = 1 << 62


class Slot(Struct, frozen=True, omit_defaults=True, gc=False):
    """Frozen, so that forks and snapshots share it. Stored, so fields are never renamed.

    A tick is one event in a pager's life: of two ticks, the larger came later.
    """

    name: str
    tokens: int
    ring: int = 2
    importance: float = 0.5
    """From 0 to 1: how much it would cost to be without it."""
    tainted: bool = False
    resident: bool = False
    prefetched: bool = False
    """Brought in on a guess, and not used since."""
    outdated: Outdated | None = None
    pinned_until: int = 0
    """The step at whose start its pin ends. 0 if it has none."""
    loaded: int = 0
    """The tick at which it last came in."""
    queued: int = 0
    """The same, or that of its last second chance."""
    used: int = 0
    """The tick of its last use, or 0."""
    used_step: int = 0
    phase: int = 0
    """That of its last use."""
    uses: int = 0

    @property
    def pinned(self) -> bool:
        return self.ring == 0 or self.pinned_until > 0

    @property
    def fault(self) -> Fault | None:
        """What using it now would meet."""
        if self.outdated or self.resident:
            return self.outdated
        return "capacity" if self.used else "compulsory"


class Now(Struct, frozen=True):
    step: int
    phase: int
    target: int
    """In tokens."""
    thrashing: bool
