"""What each level has reserved and spent, of one unit. No I/O."""

from bisect import bisect_left
from collections import defaultdict

from msgspec import Struct

from hkos.abi.policy import Limit, Limits, Unit, show
from hkos_tcb.invariant import invariant

TICK_NS = 10**9
LONGEST_WINDOW_NS = 86_400 * 10**9


class Account(Struct):
    reserved: int = 0
    spent: int = 0
    ticks: list[tuple[int, int]] = []
    """For each recent second with spending: when it ended, and `spent` before it."""

    def used(self, limit: Limit, now_ns: int) -> int:
        """A reservation counts in every window. Only what is spent ages out."""
        if limit.window_ns is None:
            return self.reserved + self.spent
        first = bisect_left(self.ticks, (now_ns - limit.window_ns,))
        aged = self.ticks[first][1] if first < len(self.ticks) else self.spent
        return self.reserved + self.spent - aged

    def spend(self, amount: int, at_ns: int) -> None:
        if not self.ticks or self.ticks[-1][0] < at_ns:
            del self.ticks[: bisect_left(self.ticks, (at_ns - LONGEST_WINDOW_NS,))]
            self.ticks.append((at_ns + TICK_NS, self.spent))
        self.spent += amount

    def refund(self, amount: int, spent_at_ns: int) -> None:
        """As if it had never been spent, so that no window gains by it."""
        self.spent -= amount
        self.ticks = [(end, n - amount * (end - TICK_NS > spent_at_ns)) for end, n in self.ticks]


class Budgets(Struct):
    unit: Unit
    accounts: dict[str, Account] = {}
    grants: dict[str, Account] = {}
    """What operators have added to each limit. It ages out of a window as spending does."""

    def __post_init__(self) -> None:
        self.accounts = defaultdict(Account, self.accounts)
        self.grants = defaultdict(Account, self.grants)

    def left(self, level: str, limit: Limit, now_ns: int) -> int:
        granted = self.grants[level].used(limit, now_ns) if level in self.grants else 0
        return max(0, (limit.amount or 0) + granted - self.accounts[level].used(limit, now_ns))

    def tightest(self, limits: Limits, now_ns: int) -> tuple[int, str] | None:
        """What is left at the level that has least, and that level. None if none has a limit."""
        left = (
            (self.left(level, limit, now_ns), level)
            for level, limit in self._open(limits).items()
            if limit.amount is not None
        )
        return min(left, default=None)

    def closed(self, limits: Limits) -> bool:
        """Whether one of these levels is a task that has ended."""
        return len(self._open(limits)) < len(limits)

    def shortfall(self, limits: Limits, left: int, level: str) -> str:
        limit = limits[level]
        window = f" per {limit.window_ns / 3600e9:g} h" if limit.window_ns else ""
        whole = show(limit.amount or 0, self.unit)
        return f"{level} has {show(left, self.unit)} of {whole} {self.unit}{window} left"

    def reserve(self, limits: Limits, amount: int, at_ns: int) -> None:
        # Recovery replays through here too, so this never refuses.
        room = self.tightest(limits, at_ns)
        invariant(room is None or amount <= room[0], "budget")
        for level in self._open(limits):
            self.accounts[level].reserved += amount

    def settle(self, limits: Limits, *, reserved: int, spent: int, at_ns: int) -> None:
        for level in self._open(limits):
            self.accounts[level].reserved -= reserved
            self.accounts[level].spend(spent, at_ns)

    def refund(self, limits: Limits, amount: int, spent_at_ns: int) -> None:
        for level in self._open(limits):
            self.accounts[level].refund(amount, spent_at_ns)

    def _open(self, limits: Limits) -> Limits:
        # A task's account lasts as long as the task. In micro mode, a charge that was decided
        # while it lived can follow its end in the log.
        return {k: v for k, v in limits.items() if k in self.accounts or not k.startswith("task ")}
