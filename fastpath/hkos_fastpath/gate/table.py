"""The gate's copy of the capability table, which the core keeps current."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping

from hkos.abi import core
from hkos.abi.errors import Refusal
from hkos.abi.policy import Right
from hkos.abi.tasks import Rights, Task, check, gone, out_of_time
from hkos.router import Router
from hkos_fastpath import eager

Follower = Callable[[Mapping[str, Task | None]], Awaitable[bool] | None]
"""Hears of changed tasks. It may promise to say whether their processes have obeyed."""


class Table:
    def __init__(self, router: Router, on_end: Callable[[Task], None]) -> None:
        self._router, self._on_end = router, on_end
        self.tasks: dict[str, Task] = {}
        self.rights: dict[str, Rights] = {}
        self._working: dict[str, set[_Lifetime]] = defaultdict(set)
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self.followers: list[Follower] = []
        self.on_reload: Callable[[bytes], Awaitable[None]] | None = None
        self.on_stale: list[Callable[[list[str]], Awaitable[None]]] = []
        """Each drops its copies of memory keys that an operator has changed."""
        router.serve({core.Push: self._take}, to=["capabilities"])

    def get(self, id: str) -> Task:
        if task := self.tasks.get(id):
            return task
        raise gone(id).error()

    async def check(self, task: Task, need: tuple[Right, str] | None) -> None:
        """Raises the refusal, if there is one. While the task is paused, this waits."""
        if self.get(task.id).paused:
            await eager.in_a_task()
            with self.while_alive(task):
                while self.get(task.id).paused:
                    await self._news.wait()
        if not self._router.mode.gate_checks:
            await self._router.call(core.Check(task.id, need))
        elif why := check(self.get(task.id), self.rights[task.id], need, now_ns=time.time_ns()):
            raise why.error()

    def while_alive(self, task: Task) -> "_Lifetime":
        """Cuts the work inside its `with` short if the task ends, or runs out of time."""
        return _Lifetime(self.get(task.id), self._working[task.id], self._loop)

    async def _take(self, push: core.Push) -> bool:
        changes = dict.fromkeys(self.tasks if push.whole else ()) | push.tasks
        for id, task in changes.items():
            if task:
                self.tasks[id], self.rights[id] = task, Rights(task.capabilities)
            elif ended := self.tasks.pop(id, None):
                del self.rights[id]
                for lifetime in self._working.pop(id, ()):
                    lifetime.cut(gone(id))
                self._on_end(ended)
        self._news.set()
        self._news.clear()
        obeying = [promise for follow in self.followers if (promise := follow(changes))]
        for forget in self.on_stale if push.stale else ():
            await forget(push.stale)
        if push.config and self.on_reload:
            await self.on_reload(push.config)
        return all([await promise for promise in obeying])


class _Lifetime:
    __slots__ = ("_others", "_timer", "_why", "_work")

    def __init__(
        self, task: Task, others: set["_Lifetime"], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._others, self._work, self._timer = others, asyncio.current_task(loop), None
        self._why: Refusal | None = None
        if task.deadline_ns is not None:
            left_s = (task.deadline_ns - time.time_ns()) / 1e9
            self._timer = loop.call_later(left_s, self.cut, out_of_time(task.id))

    def cut(self, why: Refusal) -> None:
        if self._work and not self._why:
            self._why = why
            self._work.cancel()

    def __enter__(self) -> None:
        self._others.add(self)

    def __exit__(self, *_: object) -> None:
        self._others.remove(self)
        if self._timer:
            self._timer.cancel()
        # If the caller has left as well, the cancellation goes on.
        if self._work and self._why and not self._work.uncancel():
            raise self._why.error() from None
