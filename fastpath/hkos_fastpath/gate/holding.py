"""A call that the core has held: announcing it, and waiting for the operator."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from hkos.abi.errors import ApprovalPending, Unavailable
from hkos.abi.tasks import PAUSED, Task
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.calls import Announce
from hkos_policies.amounts import duration_ns
from hkos_policies.schema import Config

R = TypeVar("R")

ASK_EVERY_S = 0.25
MAX_TOLD = 10_000


class Holding:
    def __init__(self, router: Router, config: Config, background: Background) -> None:
        self._call, self._config, self._background = router.call, config, background
        self._told: set[tuple[str, str]] = set()
        """Tasks, each with a hold that their own records name."""

    async def patiently(
        self,
        task: Task,
        id: str,
        tool: str,
        ask: Callable[[], Awaitable[R]],
        wait_s: float | None = None,
    ) -> R:
        """Ask until the call `id` is no longer held, or its agent's `approval_wait` is over.

        A pause that comes meanwhile is waited out.
        """
        until = None
        while True:
            try:
                return await ask()
            except ApprovalPending as held:
                if until is None:
                    if held.id == id:
                        self._tell(task, id)
                        self._background.start(self._announce(task, id, tool, str(held)))
                    until = time.monotonic() + (self._wait_s(task) if wait_s is None else wait_s)
                if time.monotonic() >= until:
                    # Asking again is how an agent waits, so only a task's first time is recorded.
                    held.recorded = not self._tell(task, held.id)
                    raise
            except Unavailable as error:
                if error.id != PAUSED:
                    raise
            await asyncio.sleep(ASK_EVERY_S)

    def _tell(self, task: Task, hold: str) -> bool:
        """Whether it is news to the task."""
        if news := (task.id, hold) not in self._told:
            self._told = self._told if len(self._told) < MAX_TOLD else set()
            self._told.add((task.id, hold))
        return news

    def _wait_s(self, task: Task) -> float:
        agent = self._config.agents.get(task.agent)
        return (duration_ns(agent.approval_wait if agent else None) or 0) / 1e9

    async def _announce(self, task: Task, id: str, tool: str, reason: str) -> None:
        await self._call(Announce(id, task.domain, task.agent, task.id, tool, reason))
