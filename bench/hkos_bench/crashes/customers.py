"""SDK clients that keep a real kernel busy, and remember what it acknowledged."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi.policy import SCALE
from hkos.home import Home
from hkos_bench.crashes.violation import Violations
from hkos_userland.sdk.asynchronous import AsyncTask

GRANT = 40
"""An agent's budget, and what is added each time that it runs out."""
KEYS_PER_WRITER = 4


@dataclass
class Order:
    """Its number is its idempotency key, however often it is asked for."""

    number: int
    agent: str
    amount: int
    confirmed: bool = False


@dataclass
class Customers:
    ledger: Path
    """The tool's own, with the number of each order that it has run."""
    random: Random
    violations: Violations
    counts: Counter[str]
    in_flight: Counter[str] = field(default_factory=Counter)
    orders: list[Order] = field(default_factory=list)
    _keys: dict[str, str] = field(default_factory=dict)
    _granted: Counter[str] = field(default_factory=Counter)
    _granting: bool = False
    _written: Counter[str] = field(default_factory=Counter)
    """By memory key, the last value that was acknowledged. Each is one above the one before."""

    async def keep(
        self, home: Home, agent: str, job: Callable[[AsyncTask], Awaitable[object]]
    ) -> None:
        """Do `job` to its end, in a new task each time that it is cut off."""
        while True:
            with suppress(hkos.Unavailable, hkos.InDoubt, hkos.Conflict):
                if agent not in self._keys:
                    key = await asyncio.to_thread(operator.ask, home, core.CreateKey(agent))
                    self._keys.setdefault(agent, key)
                async with hkos.aconnect(self._keys[agent]) as task:
                    await job(task)
                    return
            await asyncio.sleep(0.02)

    async def pay(self, home: Home, task: AsyncTask) -> None:
        while True:
            recent = [order for order in self.orders[-20:] if order.agent == task.agent]
            if recent and self.random.random() < 0.4:
                order = self.random.choice(recent)
            else:
                order = Order(len(self.orders), task.agent, self.random.randint(1, 5))
                self.orders.append(order)
            if not await self._commit(task, order):
                await self._top_up(home, task.agent)

    async def repeat(self, task: AsyncTask) -> None:
        """The last orders that were made before the whole kernel was killed."""
        for order in [order for order in self.orders if order.agent == task.agent][-20:]:
            await self._commit(task, order)

    async def write(self, name: int, task: AsyncTask) -> None:
        """Each write is a swap, so that one which was lost cannot be hidden by the next."""
        versions = await self.read(name, task)
        while True:
            key = self.random.choice(list(versions))
            with self._flying("writes"):
                value = self._written[key] + 1
                versions[key] = await task.mem_write(key, value, if_version=versions[key])
            self._written[key] = value

    async def read(self, name: int, task: AsyncTask) -> dict[str, int]:
        versions = {}
        for key in (f"{name}/{n}" for n in range(KEYS_PER_WRITER)):
            entry, least = await task.mem_entry(key), self._written[key]
            self._written[key], versions[key] = entry.value or 0, entry.version
            why = f"{key} fell from {least} to {entry.value}"
            self.violations.check(self._written[key] >= least, "acknowledged is durable", why)
        return versions

    def reconcile(self) -> None:
        """With the tool's ledger."""
        runs, check = self._runs(), self.violations.check
        for order in self.orders:
            ran = f"order {order.number} ran {runs[order.number]} times"
            check(runs[order.number] <= 1, "at most once", ran)
            check(runs[order.number] >= order.confirmed, "acknowledged is durable", ran)
        for agent in {order.agent for order in self.orders}:
            self._check_budget(agent)
        self.counts["effects_run"] = runs.total()
        self.counts["effects_run_unconfirmed"] = sum(not self.orders[n].confirmed for n in runs)

    async def _commit(self, task: AsyncTask, order: Order) -> bool:
        """False if it is over budget."""
        args = {"order": order.number, "amount": order.amount}
        self.counts["effects_asked_again"] += order.confirmed
        try:
            with self._flying("effects"):
                result = await task.irrev_commit("pay", args, key=str(order.number))
        except (hkos.InDoubt, hkos.ToolFailed):
            return True
        except hkos.OverBudget:
            self.counts["effects_over_budget"] += 1
            return False
        why = f"order {order.number} got the result of {result}"
        self.violations.check(result == order.number, "at most once", why)
        order.confirmed = True
        return True

    async def _top_up(self, home: Home, agent: str) -> None:
        if not self._granting:
            self._check_budget(agent)
            self._granting, self._granted[agent] = True, self._granted[agent] + GRANT
            try:
                grant = core.TopUp(f"agent {agent}", "risk", GRANT * SCALE)
                await asyncio.to_thread(operator.ask, home, grant)
            finally:
                self._granting = False

    def _check_budget(self, agent: str) -> None:
        ran = ((self.orders[number], times) for number, times in self._runs().items())
        spent = sum(order.amount * times for order, times in ran if order.agent == agent)
        limit = GRANT + self._granted[agent]
        self.violations.check(spent <= limit, "budget", f"{agent} spent {spent} of {limit}")

    def _runs(self) -> Counter[int]:
        *lines, _ = self.ledger.read_text().split("\n")
        return Counter(map(int, lines))

    @contextmanager
    def _flying(self, kind: str) -> Iterator[None]:
        self.in_flight[kind] += 1
        try:
            yield
            self.counts[f"{kind}_acknowledged"] += 1
        finally:
            self.in_flight[kind] -= 1
