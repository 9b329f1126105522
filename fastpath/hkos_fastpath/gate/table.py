"""The gate's copy of the capability table, which the core keeps current."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hkos.abi import core
from hkos.abi.policy import Right
from hkos.abi.tasks import Rights, Task, check, gone, out_of_time
from hkos.router import Router


class Table:
    def __init__(self, router: Router, on_end: Callable[[str], None]) -> None:
        self._router, self._on_end = router, on_end
        self.tasks: dict[str, Task] = {}
        self.rights: dict[str, Rights] = {}
        self._deadlines: dict[str, set[asyncio.Timeout]] = {}
        router.serve({core.Push: self._take}, to=["capabilities"])

    def get(self, id: str) -> Task:
        if task := self.tasks.get(id):
            return task
        raise gone(id).error()

    async def check(self, task: Task, need: tuple[Right, str] | None) -> None:
        if not self._router.mode.gate_checks:
            await self._router.call(core.Check(task.id, need))
        elif why := check(self.get(task.id), self.rights[task.id], need, now_ns=time.time_ns()):
            raise why.error()

    @asynccontextmanager
    async def while_alive(self, task: Task) -> AsyncIterator[None]:
        """Cut the work inside short if the task ends, or runs out of time."""
        deadlines = self._deadlines.setdefault(self.get(task.id).id, set())
        left_s = None if task.deadline_ns is None else (task.deadline_ns - time.time_ns()) / 1e9
        try:
            async with asyncio.timeout(left_s) as deadline:
                deadlines.add(deadline)
                try:
                    yield
                finally:
                    deadlines.remove(deadline)
        except TimeoutError:
            raise (out_of_time if task.id in self.tasks else gone)(task.id).error() from None

    async def _take(self, push: core.Push) -> None:
        changes = dict.fromkeys(self.tasks if push.whole else ()) | push.tasks
        for id, task in changes.items():
            if task:
                self.tasks[id], self.rights[id] = task, Rights(task.capabilities)
            elif self.tasks.pop(id, None):
                del self.rights[id]
                for deadline in self._deadlines.pop(id, ()):
                    if not deadline.expired():
                        deadline.reschedule(0)
                self._on_end(id)
