"""Work that must finish even if whoever began it stops waiting."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from hkos.abi.errors import KernelError

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A refusal that nobody waits for is dropped. Any other failure is logged."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._done)
        return task

    async def finish(self, timeout_s: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and not isinstance(task.exception(), KernelError | None):
            logging.error("background work failed", exc_info=task.exception())
