"""Records of hot calls, sent to the log in batches so that no such call waits for it."""

import asyncio
import time

from hkos.abi import core
from hkos.abi.records import HotEvent, record
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.background import Background

LINGER_S = 0.02
MAX_BACKLOG_BYTES = 32 << 20
RECORD_BYTES = 1024
NO_SLOT = -1
"""For a task that the core has not heard of."""


class Notes:
    def __init__(self, router: Router, background: Background) -> None:
        self._router, self._background = router, background
        self._batch: list[core.Note] = []
        self._batch_bytes = self._backlog_bytes = 0

    @property
    def behind(self) -> bool:
        """Whether new calls should wait for `flush`."""
        return self._backlog_bytes > MAX_BACKLOG_BYTES

    def add(self, event: HotEvent, call: str, task: Task | None, **payloads: list[bytes]) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(LINGER_S, self._send_soon)
        fact = record(event, call, task, {}, time.time_ns())
        slot = task.slot if task else core.HOST_SLOT
        self._batch.append(core.Note(fact, None if slot == NO_SLOT else slot, payloads))
        size = RECORD_BYTES
        for parts in payloads.values():
            size += sum(map(len, parts))
        self._batch_bytes += size
        self._backlog_bytes += size

    async def flush(self) -> None:
        """Returns once every note so far has its place in the log, ahead of what comes next."""
        if not self._backlog_bytes:
            return
        batch, size, self._batch, self._batch_bytes = self._batch, self._batch_bytes, [], 0
        try:
            await self._router.call(core.Notes(batch))
        finally:
            self._backlog_bytes -= size

    def _send_soon(self) -> None:
        if not self._batch:
            return
        if self._router.reaches("audit"):
            self._background.start(self.flush())
        else:
            asyncio.get_running_loop().call_later(LINGER_S, self._send_soon)
