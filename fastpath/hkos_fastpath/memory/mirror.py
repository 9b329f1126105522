"""Keeps one index equal to what some read patterns cover of one namespace.

It hears of writes from before its scan begins, so none is missed, and versions settle which of the
two is newer. The index belongs to one thread, and changes reach it through a queue.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from hkos.abi.core import Load, Scan, Value
from hkos.abi.policy import covers
from hkos.router import Router
from hkos_fastpath.memory.calls import Search
from hkos_fastpath.memory.index import Index

T = TypeVar("T")

QUEUED_BYTES, CHANGE_BYTES = 8 << 20, 2048
"""Changes wait for a search until there are this many, since each commit takes milliseconds."""


class Mirror:
    def __init__(self, index: Index, patterns: tuple[str, ...], domain: str, thread: Executor):
        self.index, self.patterns, self.domain, self._thread = index, patterns, domain, thread
        self.broken, self.searched_at = False, time.monotonic()
        self._changes: deque[tuple[str, Value]] = deque()
        self._queued_bytes = 0
        self._unscanned = dict.fromkeys(patterns, "")
        """How far each has been scanned. A search that is cut short leaves the rest to the next."""
        self._scanning = asyncio.Lock()

    @property
    def bytes(self) -> int:
        return self.index.bytes + self._queued_bytes

    @property
    def due(self) -> bool:
        return self._queued_bytes >= QUEUED_BYTES

    def hear(self, key: str, value: Value) -> None:
        if any(covers(pattern, key) for pattern in self.patterns):
            self._changes.append((key, value))
            self._queued_bytes += CHANGE_BYTES + len(value.json or b"") + len(value.about or b"")

    async def scan(self, router: Router, search: Search, check_size: Callable[[], None]) -> None:
        """With the rights of the task that searches."""
        async with self._scanning:
            while self._unscanned:
                check_size()
                pattern, after = next(iter(self._unscanned.items()))
                if many := pattern.endswith("*"):
                    found = await router.call(Scan(search.call, search.task, pattern[:-1], after))
                else:
                    found = {pattern: await router.call(Load(search.call, search.task, pattern))}
                for key, value in found.items():
                    self.hear(key, value)
                if many and found:
                    self._unscanned[pattern] = max(found)
                else:
                    del self._unscanned[pattern]
                if self.due:
                    await self.catch_up()
                else:
                    await asyncio.sleep(0)  # In one process, a scan may never have had to wait.

    def catch_up(self) -> "asyncio.Future[None]":
        """It goes on even if nobody waits for it."""
        self._queued_bytes = 0
        return asyncio.shield(self.on_thread(self._apply))

    def on_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._thread.submit(work))

    def _apply(self) -> None:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        try:
            self.index.update(changes, time.time_ns())
        except BaseException:
            self.broken = True
            raise
        self.broken |= self.index.worn
