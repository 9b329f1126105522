"""At most once, for a door that carries no idempotency key.

The gate makes the key, from the task's name, the tool and the arguments, and tells the core to let
it go once the result has reached the caller. Until then an identical call is a retry, and joins.
Identical calls that a model made in one reply are not retries, so each gets a key of its own.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TypeVar

from hkos.abi import core
from hkos.abi.errors import KernelError
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.background import Background

R = TypeVar("R")

FORGET_S = 3600


@dataclass(slots=True)
class _Twins:
    unclaimed: deque[int]
    at: float


@dataclass(slots=True)
class _Alike:
    """One task's calls with one tool and one set of arguments."""

    waiting: dict[int, int] = field(default_factory=dict)
    """Callers, for each copy whose result has not been delivered."""
    delivered: set[str] = field(default_factory=set)
    letting_go: asyncio.Task[None] | None = None
    at: float = 0


class Joining:
    def __init__(self, router: Router, background: Background) -> None:
        self._call, self._background = router.call, background
        self._twins: dict[str, _Twins] = {}
        self._alike: dict[str, _Alike] = {}

    def expect(self, task: Task, tool: str, args: bytes, copies: int) -> None:
        """One reply of a model has made this call `copies` times."""
        self._twins[_name(task.key, tool, args)] = _Twins(deque(range(copies)), time.monotonic())

    async def once(
        self,
        task: Task,
        scope: str,
        tool: str,
        args: bytes,
        run: Callable[[str], Awaitable[R]],
        listening: Callable[[], bool],
    ) -> R:
        """`run` makes the call under the key that it is given."""
        twins = self._twins.get(_name(task.key, tool, args))
        name = _name(f"{task.key} {scope}", tool, args)
        alike = self._alike.setdefault(name, _Alike())
        copy = (
            twins.unclaimed.popleft()
            if twins and twins.unclaimed
            else min(alike.waiting, default=0)
        )
        alike.waiting[copy], key = alike.waiting.get(copy, 0) + 1, f"joined {name} {copy}"
        try:
            if alike.letting_go:
                await asyncio.wait([alike.letting_go])
            result = await run(key)
        finally:
            alike.waiting[copy], alike.at = alike.waiting[copy] - 1, time.monotonic()
        if listening() and not alike.waiting[copy]:
            del alike.waiting[copy]
            alike.delivered.add(key)
        # Twins go together. After a crash, a retry of either then finds the first key still taken.
        if alike.delivered and not (alike.waiting or (twins and twins.unclaimed)):
            keys, alike.delivered = alike.delivered, set()
            alike.letting_go = self._background.start(
                self._let_go(task.agent, keys, alike.letting_go)
            )
        return result

    def sweep(self) -> None:
        stale = time.monotonic() - FORGET_S
        self._twins = {name: twins for name, twins in self._twins.items() if twins.at > stale}
        self._alike = {
            n: a for n, a in self._alike.items() if a.at > stale or any(a.waiting.values())
        }

    async def _let_go(self, agent: str, keys: set[str], earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        # If this is lost, the next identical call joins when it need not, and its reply says so.
        with suppress(KernelError):
            for key in sorted(keys, reverse=True):
                await self._call(core.Deliver(agent, key))


def _name(holder: str, tool: str, args: bytes) -> str:
    return sha256(b"\0".join([holder.encode(), tool.encode(), args])).hexdigest()
