"""Keeps one group of processes running."""

import asyncio
import logging
import os
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hkos import wire
from hkos.supervisor.plan import Group, Program

STEADY_S = 5
MAX_BACKOFF_S = 5
STOP_S = 25


class Keeper:
    def __init__(
        self, group: Group, folder: Path, lock: int, on_change: Callable[[], None]
    ) -> None:
        self._group, self._folder, self._lock, self.on_change = group, folder, lock, on_change
        self.running: dict[str, Process] = {}
        self.restarts, self.serving = 0, False
        self.first_start: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Whether the group came to serve before any of it died."""
        self._keeping = asyncio.create_task(self._keep())

    async def stop(self) -> None:
        """Cut each lifeline, and give the processes time to finish."""
        self._keeping.cancel()
        await asyncio.wait([self._keeping])
        for process in self.running.values():
            if process.stdin:
                process.stdin.close()
        if self.serving:
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    asyncio.gather(*(p.wait() for p in self.running.values())), STOP_S
                )
        await self._kill()

    async def greet_again(self) -> None:
        """Returns once each process can read its new greeting. One that has died will get it."""
        for program in self._group.programs:
            if program.greeting and (process := self.running.get(program.name)) and process.stdin:
                process.stdin.transport.set_write_buffer_limits(0)
                process.stdin.write(wire.frame(program.greeting()))
                with suppress(ConnectionError):
                    await process.stdin.drain()

    async def restart(self) -> None:
        """Returns once no process of the group is one that ran before."""
        for process in list(self.running.values()):
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _keep(self) -> None:
        if self._group.on_demand:
            await _readable(self._group.on_demand.fileno())
        backoff_s = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._run_once()
            except OSError as error:
                logging.error("a process could not be started: %s", error)
            await self._kill()
            if not self.first_start.done():
                self.first_start.set_result(False)
            self.restarts += 1
            self.on_change()
            # The first restart is at once. A group that keeps dying is retried ever more slowly.
            backoff_s = 0 if time.monotonic() - began > STEADY_S else backoff_s
            await asyncio.sleep(backoff_s)
            backoff_s = min(MAX_BACKOFF_S, backoff_s * 2 + 0.02)

    async def _run_once(self) -> None:
        for program in self._group.programs:
            self.running[program.name] = await self._start(program)
        self.on_change()
        ready = asyncio.create_task(self._await_ready())
        ends = {asyncio.create_task(p.wait()): name for name, p in self.running.items()}
        try:
            ended, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        for end in ended:
            logging.error("%s ended with status %d", ends[end], end.result())

    async def _start(self, program: Program) -> Process:
        process = await asyncio.create_subprocess_exec(
            *program.arguments,
            stdin=PIPE,
            stdout=DEVNULL,
            cwd=self._folder,
            env=program.environment,
            # Kernel processes hold the lock too, so no new kernel starts beside a dying one.
            pass_fds=[*program.descriptors, *([self._lock] if self._group.ready_fd else [])],
            start_new_session=True,
        )
        if program.greeting and process.stdin:
            process.stdin.write(wire.frame(program.greeting()))
        return process

    async def _await_ready(self) -> None:
        if pipe := self._group.ready_fd:
            for _ in self._group.programs:
                await _readable(pipe)
                os.read(pipe, 1)
        self.serving = True
        self.on_change()
        if not self.first_start.done():
            self.first_start.set_result(True)

    async def _kill(self) -> None:
        self.serving = False
        for process in self.running.values():
            with suppress(ProcessLookupError):
                process.kill()
        for process in self.running.values():
            await process.wait()
        self.running = {}
        if pipe := self._group.ready_fd:
            os.set_blocking(pipe, False)
            with suppress(BlockingIOError):
                os.read(pipe, 64)


async def _readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
