"""Tokens, leased from the core in chunks, so that most inference calls never wait for it.

The core counts a whole lease against every budget until it hears what was used. So a call is
refused only after the spare part of every lease on the short level has been handed back.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from hkos.abi import core
from hkos.abi.errors import KernelError, OverBudget, Unavailable
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.background import Background

CHUNK_TOKENS, MAX_CHUNK_TOKENS = 1 << 16, 1 << 22


@dataclass(slots=True)
class Lease:
    task: Task
    held: int = 0
    """What the core has certainly granted."""
    asked: int = 0
    """What it may have granted. This is more than `held` only if its answer was not awaited."""
    used: int = 0
    out: int = 0
    """Reserved by calls in flight."""
    idle: bool = False
    ended: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def free(self) -> int:
        return self.held - self.used - self.out


class Leases:
    """Good for one attachment to the core, which forfeits all leases at the next."""

    def __init__(self, router: Router, background: Background) -> None:
        self._router, self._background = router, background
        self._leases: dict[str, Lease] = {}
        self._recalls = 0
        self.void = False

    async def reserve(self, task: Task, *, least: int, most: int) -> tuple[Lease, int]:
        """As many tokens as there are, from `least` to `most`. Pass both results to `settle`."""
        lease = self._leases.get(task.id) or self._leases.setdefault(task.id, Lease(task))
        if lease.free >= most and not lease.lock.locked():
            lease.out, lease.idle = lease.out + most, False
            return lease, most
        recalled: set[str] = set()
        recalling = False
        try:
            while True:
                async with lease.lock:
                    lease.idle, grant = False, core.Grant(0)
                    if lease.free < most:
                        # A busy task comes back less often, and so an idle one holds little.
                        busy = min(MAX_CHUNK_TOKENS, 2 * (lease.used + lease.out + most))
                        spare = 0 if self._recalls else max(CHUNK_TOKENS, busy)
                        grant = await self._renew(lease, lease.out + most, spare)
                    if lease.free >= most or (grant.tightest in recalled and lease.free >= least):
                        lease.out += (tokens := min(most, lease.free))
                        return lease, tokens
                    if grant.tightest in recalled:
                        flying = f", {lease.out} of them for calls in flight" if lease.out else ""
                        raise OverBudget(
                            f"a call that needs {least} tokens is refused: {grant.why}{flying};"
                            " ask for fewer, or see hkos budget"
                        )
                self._recalls, recalling = self._recalls + (not recalling), True
                recalled.add(grant.tightest)
                others = (o for o in self._leases.values() if o is not lease)
                await self.hand_back(
                    [o for o in others if grant.tightest in o.task.limits["tokens"]]
                )
        finally:
            self._recalls -= recalling

    def settle(self, lease: Lease, *, reserved: int, used: int) -> None:
        lease.out -= reserved
        lease.used += used
        # Use beyond the lease is news to the core, and others must not be admitted without it.
        if lease.ended or lease.free < 0:
            self._background.start(self._shrink(lease))

    def end(self, task: str) -> None:
        if lease := self._leases.get(task):
            lease.ended = True
            self._background.start(self._shrink(lease))

    def sweep(self) -> None:
        """Hand back what has lain idle since the last sweep, since a crash would forfeit it."""
        self._background.start(self.hand_back([o for o in self._leases.values() if o.idle]))
        for lease in self._leases.values():
            lease.idle = True

    async def hand_back(self, leases: list[Lease] | None = None) -> None:
        chosen = self._leases.values() if leases is None else leases
        await asyncio.gather(*(self._shrink(o) for o in chosen if o.asked > o.out or o.used))

    async def _shrink(self, lease: Lease) -> None:
        async with lease.lock:
            with suppress(KernelError):
                if lease.asked > lease.out or lease.used:
                    await self._renew(lease, min(lease.out, lease.held), 0)
            if lease.ended and not (lease.out or lease.used):
                self._leases.pop(lease.task.id, None)

    async def _renew(self, lease: Lease, need: int, spare: int) -> core.Grant:
        if self.void:
            raise Unavailable("the kernel's core has restarted; call again")
        used, lease.used = lease.used, 0
        lease.held = max(0, min(lease.held - used, need))
        lease.asked = max(lease.asked, need + spare)
        try:
            grant = await self._router.call(core.Lease(lease.task.id, used, need, need + spare))
        except KernelError:
            lease.held, lease.used = lease.held + used, lease.used + used
            raise
        lease.held = lease.asked = grant.held
        return grant
