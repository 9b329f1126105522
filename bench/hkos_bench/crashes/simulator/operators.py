"""The operators' half of the workload: their verbs, and the upkeep of the state folder."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from hkos.abi import core, tasks
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos.abi.policy import SCALE
from hkos_bench.crashes.simulator.bank import Bank, Grant
from hkos_bench.crashes.simulator.books import EVERYTHING, FLEETING, Books, Task
from hkos_bench.crashes.simulator.clock import MS
from hkos_bench.crashes.simulator.host import Host
from hkos_bench.crashes.simulator.terms import DOMAINS, WINDOW_NS, Terms, encoded
from hkos_fastpath.background import Background
from hkos_tcb import snapshots
from hkos_tcb.store import Store

R = TypeVar("R")

LEVELS = ["host", *(f"agent {agent}" for agent in DOMAINS), "domain shop", "domain bank"]


@dataclass
class Operators:
    host: Host
    books: Books
    bank: Bank
    counts: Counter[str]

    def __post_init__(self) -> None:
        self._random, self._trail = self.host.clock.random, self.books.trail
        self._background = Background()

    async def work(self) -> None:
        await asyncio.gather(
            self._keep(self._rule, self._rule, self._resolve, self._grant),
            self._keep(
                self._reload, self._revoke, self._revoke, self._end, self._wait, self._erase
            ),
            self._keep(self._snapshot, self._snapshot, self._rotate, self._revoke_key, self._erase),
            self._keep(self._forget),
        )

    async def _keep(self, *moves: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self.host.clock.pause(20 * MS)
            with suppress(KernelError):
                await self._random.choice(moves)()

    async def _order(self, verb: core.Call[R]) -> R:
        answer = await self.host.order(verb)
        what = verb.event if isinstance(verb, core.Declare) else verb
        self.counts[f"obeyed_{type(what).__name__.lower()}"] += 1
        return answer

    def _recent(self, among: list[R]) -> R:
        if not among:
            raise Invalid("there is none yet")
        return self._random.choice(among[-4:])

    async def _rule(self, hold: str = "") -> None:
        hold, approved = hold or self._recent(list(self.bank.holds)), self._random.random() < 0.8
        self.bank.holds[hold].approved |= approved
        await self._order(core.Rule(hold, approved))
        self.books.acknowledged(ev.Ruled(approved) in self._trail.events(ev.Ruled, hold), hold)

    async def _resolve(self) -> None:
        """Truthfully. A rerun could make the answer stale, so `ship` is left to those."""
        doubt = ev.Settled("in_doubt")
        effect = self._recent([r.call for r in self._trail.records(ev.Settled) if r.event == doubt])
        if self._trail.events(ev.Reserved, effect)[0].tool != "ship":
            order = self.bank.runs.get(effect)
            applied = bool(order and order.applied_by == effect)
            await self._order(core.Resolve(effect, applied, b"%d" % (order.number if order else 0)))
            self.books.acknowledged(self._trail.events(ev.Resolved, effect), effect)

    async def _grant(self) -> None:
        grant = Grant(self._random.choice(LEVELS), self._random.randint(1, 50))
        self.bank.grants.append(grant)
        event = ev.Granted(grant.level, "risk", grant.amount * SCALE)
        await self._order(core.TopUp(event.level, event.unit, event.amount))
        grant.by_ns = self.books.now_ns()
        self.books.acknowledged(event in self._trail.events(ev.Granted), "a grant")

    async def _reload(self) -> None:
        terms = self.host.terms = Terms.draw(self._random)
        self.books.propose(terms)
        await self._order(core.Reload(terms.compiled().policy, encoded(terms)))
        self.books.adopt()

    async def _wait(self) -> None:
        self.host.clock.epoch_ns += self._random.randrange(WINDOW_NS)

    async def _revoke(self) -> None:
        """From a parent, since its children must lose the right too."""
        task, start = self._some_task([t.parent for t in self.books.tasks.values() if t.parent])
        held = self._recent([c for c in start.capabilities if c.resource == "pay"])
        await self._order(core.Revoke(held.id))
        task.lost.setdefault(held.resource, self.books.now_ns())

    async def _end(self) -> None:
        task = self._recent(list(self.books.tasks.values()))
        await self._order(core.End(task.id, "killed"))
        task.lost.setdefault(EVERYTHING, self.books.now_ns())

    async def _revoke_key(self) -> None:
        task, start = self._some_task(list(self.books.tasks.values()))
        await self._order(core.RevokeKey(start.key))
        task.lost.setdefault(EVERYTHING, self.books.now_ns())

    def _some_task(self, among: list[Task]) -> tuple[Task, tasks.Task]:
        """As the books have it, and as it started."""
        task, starts = self._recent(among), self._trail.events(ev.TaskStarted)
        return task, next(start.task for start in starts if start.task.id == task.id)

    async def _erase(self) -> None:
        """Often a task with a call on hold, which an approver may be ruling on just then."""
        kind = self._random.choice((ev.Held, ev.Reserved, ev.Checkpointed))
        record = self._recent(self._trail.records(kind))
        slot = ev.slot_of(record.sealed["state" if kind is ev.Checkpointed else "args"][0])
        with suppress(Invalid):
            await self._order(core.End(record.task, "to be erased"))
        if record.call in self.bank.holds:
            self._background.start(self._rule(record.call))
        await self._order(core.Declare(ev.Erased([slot], [record.task])))
        self.books.check(not any(self._trail.key(slot)), "erasure", f"key {slot} is still on disk")

    async def _forget(self) -> None:
        """Erase a key of memory, while it is being read and written."""
        await self._order(core.Sign())
        key = f"{self._random.choice([*DOMAINS.values()])}/{FLEETING}"
        writes = [(r.event, r.sealed) for r in self._trail.records(ev.Wrote) if r.sealed]
        held = {
            e.version: ev.slot_of(sealed["value"][0])
            for e, sealed in writes
            if isinstance(e, ev.Wrote) and e.key == key
        }
        if slots := [slot for slot in sorted({*held.values()}) if any(self._trail.key(slot))]:
            await self._order(core.Declare(ev.Erased(slots, [], [key]), [key]))
            self.books.versions[key].append(max(held) + 1)

    async def _rotate(self) -> None:
        await self._order(core.Rotate())

    async def _snapshot(self) -> None:
        await self._order(core.Sign())
        length = int((await self._upkeep(partial(snapshots.take, self.host.home))).stem)
        self.counts["snapshots"] += 1
        if self._random.random() < 0.3:
            await self._order(core.Declare(ev.Retired(length)))
            await self._upkeep(partial(self._retire, length))

    def _retire(self, length: int) -> None:
        store = Store(self.host.home)
        offset, log = snapshots.load(store, length).chain.offset, store.segments()
        for start, end in zip(log.starts, log.starts[1:], strict=False):
            if end <= offset:
                log.path(start).unlink()
                self.counts["segments_retired"] += 1

    async def _upkeep(self, chore: Callable[[], R]) -> R:
        async def do() -> R:
            try:
                return chore()
            except OSError as error:
                raise Unavailable(str(error)) from None

        steward = self.host.helper("steward")
        try:
            return await self.host.ask(steward, do)
        finally:
            steward.kill()
