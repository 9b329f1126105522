"""Simulated time, and processes that run in it: each is an event loop that can be killed."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from random import Random
from typing import Any, TypeVarTuple

US, MS, S = 10**3, 10**6, 10**9

Ts = TypeVarTuple("Ts")
Job = tuple[asyncio.Handle, Callable[..., object], tuple[Any, ...], Context | None]


class Killed(BaseException):
    """Raised in a process at the instant of its death, so that it takes no further step."""


class Clock:
    def __init__(self, random: Random) -> None:
        self.random, self.now_ns = random, 0
        self.epoch_ns = 1_800_000_000 * S
        """Raising it passes time that no timer notices, as on a host that is suspended."""
        self.running: Process | None = None
        self._due: list[tuple[int, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def time_ns(self) -> int:
        self.now_ns += 1  # A real clock moves between two readings.
        return self.epoch_ns + self.now_ns

    def monotonic(self) -> float:
        return self.now_ns / S

    def lag_ns(self, usual_ns: int) -> int:
        """Mostly up to `usual_ns`, and now and then far longer."""
        draw = self.random.random()
        return int(usual_ns * (draw if draw > 0.02 else 2500 * draw))

    def at(self, when_ns: int, happen: Callable[[], object]) -> None:
        heapq.heappush(self._due, (when_ns, next(self._order), happen))

    def after(self, delay_ns: int, happen: Callable[[], object]) -> None:
        self.at(self.now_ns + delay_ns, happen)

    async def pause(self, usual_ns: int) -> None:
        await asyncio.sleep(self.lag_ns(usual_ns) / S)

    def step(self) -> None:
        when_ns, _, happen = heapq.heappop(self._due)
        self.now_ns = max(self.now_ns, when_ns)
        happen()


class Process(asyncio.BaseEventLoop):
    def __init__(self, clock: Clock, name: str, on_error: Callable[[BaseException], None]) -> None:
        """`on_error` hears of whatever would end a real process, or be logged by its loop."""
        super().__init__()
        self.clock, self.name, self.alive, self._on_error = clock, name, True, on_error
        self.on_death: list[Callable[[], None]] = []
        self._jobs: deque[Job] = deque()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._awake = False

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            self.clock.after(0, self.bury)

    def bury(self) -> None:
        """Unwind its tasks now. Left to the collector, they would end in another's turn."""
        self.alive = False
        while self.on_death:
            self.on_death.pop()()
        while self._tasks or self._jobs:
            for task in self._tasks:
                task.cancel()
            self._turn()
        self.close()

    def time(self) -> float:
        return self.clock.monotonic()

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._queue((handle, callback, args, context))
        return handle

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self.clock.at(int(when * S), partial(self._queue, (handle, callback, args, context)))
        return handle

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        if not self.alive:
            task.cancel()
        return task

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts
    ) -> asyncio.Future[Any]:
        async def in_a_thread() -> Any:
            await self.clock.pause(300 * US)
            result = func(*args)
            await self.clock.pause(300 * US)
            return result

        return self.create_task(in_a_thread())

    def add_reader(self, fd: Any, callback: Callable[[*Ts], Any], *args: *Ts) -> None:
        fd.on_readable = lambda: self.call_soon(callback, *args)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Called by the collector, at no fixed time, for a failure that nobody awaited."""

    def _queue(self, job: Job) -> None:
        if not self.is_closed():
            self._jobs.append(job)
        if self.alive and not self._awake:
            self._awake = True
            self.clock.after(self.clock.lag_ns(20 * US), self._turn)

    def _turn(self) -> None:
        self.clock.running, self._awake = self, False
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self._jobs)):
                handle, callback, args, context = self._jobs.popleft()
                if not handle.cancelled():
                    self._run(callback, args, context)
        finally:
            self.clock.running = None
            asyncio._set_running_loop(None)

    def _run(self, callback: Callable[..., object], args: Any, context: Context | None) -> None:
        with suppress(Killed):
            try:
                context.run(callback, *args) if context else callback(*args)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - each is passed on
                if self.alive:
                    self._on_error(error)
