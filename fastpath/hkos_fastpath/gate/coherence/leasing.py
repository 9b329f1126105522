"""Grants leases on memory, and ends them before whatever they promised stops being true."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import TypeVar

from hkos.abi.envelope import wrap
from hkos.abi.syscalls.coherence import BRIEF_LEASE_NS, CONFIRM, LEASE_NS, RECALL, MemLease
from hkos.abi.tasks import Task, check
from hkos.router import Router
from hkos_fastpath.gate.coherence.directory import Directory, Lease
from hkos_fastpath.gate.coherence.holder import Holder
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.table import Table

R = TypeVar("R")

MAX_UNREAD = 64
"""Recalls after which a holder loses all its leases at once. A few hundred would fill the socket of
an idle one, and the next writer would have to wait."""


class Leasing:
    def __init__(self, router: Router, table: Table) -> None:
        self._table, self._directory = table, Directory[Holder]()
        self._numbers, self._news = count(1), asyncio.Event()
        table.followers.append(self._follow)
        # While a process was away, a write may have been made that nobody will report.
        router.watchers.append(lambda: self._doubt("*"))

    def grant(self, entered: Entered, call: MemLease) -> int:
        """For how many nanoseconds the caller may keep what it is about to read."""
        holder, task = entered.session.holder, entered.task
        if not (holder and self._may_read(task.id, entered.resource)):
            return 0
        holder.polls, holder.unread = holder.polls and call.polls, 0
        length_ns = LEASE_NS if holder.polls else BRIEF_LEASE_NS
        if task.deadline_ns is not None:
            length_ns = min(length_ns, task.deadline_ns - time.time_ns())
        now_ns = time.monotonic_ns()
        lease = Lease(holder, call.ticket, task.id, entered.resource, now_ns + length_ns)
        return length_ns if self._directory.grant(lease, now_ns=now_ns) else 0

    async def change(self, patterns: list[str], work: Callable[[], Awaitable[R]]) -> R:
        """Do `work` while no agent has a copy of these keys."""
        now_ns, leases = time.monotonic_ns(), []
        for pattern in patterns:
            self._directory.modify(pattern)
            leases += self._directory.on(pattern, now_ns=now_ns)
        try:
            if leases:
                await self._outlast(leases, self._recall(leases))
            return await work()
        finally:
            for pattern in patterns:
                self._directory.settle(pattern)

    def confirmed(self, holder: Holder, recall: int) -> None:
        """It has no copy left that this recall, or an earlier one, named."""
        for lease in self._directory.of_holder(holder):
            if 0 < lease.recall <= recall:
                self._directory.release(lease)
        self._announce()

    def lost(self, holder: Holder) -> None:
        if holder.polls:  # Any other may not know yet.
            for lease in self._directory.of_holder(holder):
                self._directory.release(lease)
            self._announce()

    def _may_read(self, id: str, key: str) -> bool:
        task = self._table.tasks.get(id)
        if not task or task.paused:
            return False
        return not check(task, self._table.rights[id], ("read", key), now_ns=time.time_ns())

    def _follow(self, changes: Mapping[str, Task | None]) -> Awaitable[bool] | None:
        held = (lease for id in changes for lease in self._directory.of_task(id))
        void = [lease for lease in held if not self._may_read(lease.task, lease.key)]
        return self._outlast(void, self._recall(void)) if void else None

    def _doubt(self, pattern: str) -> None:
        self._recall(self._directory.on(pattern, now_ns=time.monotonic_ns()))

    def _recall(self, leases: Iterable[Lease[Holder]]) -> int:
        number, by_holder = next(self._numbers), defaultdict(list)
        for lease in leases:
            by_holder[lease.holder].append(lease)
        for holder, named in by_holder.items():
            holder.unread += 1
            if holder.unread >= MAX_UNREAD:
                named = self._directory.of_holder(holder)
            if fresh := [lease for lease in named if not lease.recall]:
                holder.send(wrap(0, RECALL, [lease.ticket for lease in fresh]))
            for lease in fresh:
                lease.recall = number
        return number

    async def _outlast(self, leases: list[Lease[Holder]], recall: int) -> bool:
        await asyncio.sleep(0)  # The loop sends at the end of its turn.
        for holder in {lease.holder for lease in leases}:
            if holder.polls and holder.flushed():
                self.confirmed(holder, recall)
            else:
                holder.send(wrap(0, CONFIRM, recall))
        for lease in leases:
            while self._directory.stands(lease, now_ns=(now_ns := time.monotonic_ns())):
                with suppress(TimeoutError):
                    async with asyncio.timeout((lease.until_ns - now_ns) / 1e9 + 0.001):
                        await self._news.wait()
        return True

    def _announce(self) -> None:
        self._news.set()
        self._news.clear()
