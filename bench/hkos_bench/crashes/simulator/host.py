"""The supervisor's part: it places the services in processes, and starts those that die again."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw

from hkos.abi.core import Call
from hkos.abi.errors import KernelError, Unavailable
from hkos.home import Home
from hkos.placement import CORE, MODES, Boot
from hkos.router import Router
from hkos.supervisor.founding import found
from hkos_bench.crashes.simulator import standins
from hkos_bench.crashes.simulator.bank import Bank
from hkos_bench.crashes.simulator.clock import MS, US, Clock, Killed, Process
from hkos_bench.crashes.simulator.disk import Disk
from hkos_bench.crashes.simulator.terms import Terms
from hkos_bench.crashes.violation import Violations
from hkos_fastpath.background import Background
from hkos_fastpath.context.consulting import ContextService
from hkos_fastpath.gate.gate import Gate
from hkos_fastpath.gate.reloading import reload
from hkos_fastpath.memory.cache import Cache
from hkos_tcb import boot as core_boot

R = TypeVar("R")


@dataclass
class Place:
    """A process that has started, and serves."""

    process: Process
    router: Router
    gate: Gate | None = None


@dataclass
class Host:
    clock: Clock
    home: Home
    disk: Disk
    bank: Bank
    violations: Violations
    terms: Terms
    mode: str = ""
    places: dict[str, Place] = field(default_factory=dict)
    """By service."""
    _groups: list[list[Process]] = field(default_factory=list)
    """Processes that share state, so that when one dies all start again."""
    _helpers: list[Process] = field(default_factory=list)

    def power_on(self) -> None:
        async def supervise() -> None:
            while True:
                try:
                    found(self.home)
                    break
                except OSError:  # The disk is full.
                    await self.clock.pause(5 * MS)
            placed = MODES[self.mode].processes
            core = [name for name, services in placed.items() if services[0] in CORE]
            for names in filter(None, (core, [name for name in placed if name not in core])):
                self._start_group(names)

        self.mode = self.clock.random.choice(list(MODES))
        self.start(self.helper("supervisor"), supervise)

    def power_off(self) -> list[Process]:
        processes = [*self._helpers, *(process for group in self._groups for process in group)]
        self._helpers, self._groups = [], []
        for process in processes:
            process.kill()
        return processes

    def kill(self, *, core: bool) -> bool:
        """One process, if there is one of that kind. The rest of its group soon follows."""
        placed = MODES[self.mode].processes
        alive = [p for group in self._groups for p in group if p.alive]
        if victims := [p for p in alive if (placed[p.name][0] in CORE) == core]:
            self.clock.random.choice(victims).kill()
        return bool(victims)

    def helper(self, name: str) -> Process:
        self._helpers = [process for process in self._helpers if process.alive]
        self._helpers.append(process := Process(self.clock, name, self.fault))
        return process

    async def place(self, service: str) -> Place:
        while not ((place := self.places.get(service)) and place.process.alive):
            await self.clock.pause(2 * MS)
        return place

    async def order(self, verb: Call[R]) -> R:
        """As the operator's socket would take it."""
        place = await self.place("capabilities")
        return await self.ask(place.process, partial(place.router.call, verb))

    async def ask(self, process: Process, work: Callable[[], Awaitable[R]]) -> R:
        """Run `work` in another process. Its answer is lost if that dies first."""
        answer: asyncio.Future[R] = asyncio.get_running_loop().create_future()

        def cut_off() -> None:
            if not answer.done():
                answer.set_exception(Unavailable(f"the {process.name} process went away"))

        async def serve() -> None:
            try:
                settle = partial(answer.set_result, await work())
            except KernelError as error:
                settle = partial(answer.set_exception, error)
            if process.alive and not answer.done():
                process.on_death.remove(cut_off)
                settle()

        if process.alive:
            process.on_death.append(cut_off)
            self.start(process, serve)
        else:
            cut_off()
        return await answer

    def fault(self, error: BaseException) -> None:
        """The core's own guards name the invariant that they found broken."""
        _, guard, name = str(error).partition('the invariant "')
        promise = name.partition('"')[0] if guard else "recovery"
        self.violations.found.append((promise, f"the kernel failed: {error!r}"))

    def _start_group(self, names: list[str]) -> None:
        group: list[Process] = []

        def on_error(error: BaseException) -> None:
            full = f"[Errno {errno.ENOSPC}]" in str(error)
            bereft = "Unavailable" in str(error) and not all(process.alive for process in group)
            if not (full or bereft):
                self.fault(error)
            if self.clock.running:
                self.clock.running.kill()

        def on_death() -> None:
            for process in group:
                self.clock.after(self.clock.lag_ns(500 * US), process.kill)
            self.clock.after(self.clock.lag_ns(2 * MS), again)

        def again() -> None:
            if group in self._groups and all(process.is_closed() for process in group):
                self._groups.remove(group)
                self._start_group(names)

        self._groups.append(group)
        for name in names:
            group.append(process := Process(self.clock, name, on_error))
            process.on_death.append(on_death)
            self.start(process, partial(self._serve, process, self.mode, self.terms))

    def start(self, process: Process, work: Callable[[], Any]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and not isinstance(task.exception(), Killed):
                task.result()

        process.create_task(work()).add_done_callback(on_done)

    async def _serve(self, process: Process, mode: str, terms: Terms) -> None:
        await self.clock.pause(MS)
        router, told = Router(MODES[mode], process.name), terms.compiled()
        here, place, background = router.services, Place(process, router), Background()
        async with AsyncExitStack() as stack:
            if here[0] in CORE:
                rules = terms.compiled().policy
                boot = Boot(mode, process.name, str(self.home.root), rules, -1, Raw())
                await stack.enter_async_context(core_boot.start(boot, router))
            if "context" in here:
                ContextService(router, Cache(router))
                standins.serve_search(router)
            if "tools" in here:
                standins.serve_tools(router, background, self.clock, self.bank)
            if "inference" in here:
                standins.serve_inference(router, self.clock)
            if "gate" in here:
                gate = place.gate = Gate(router, told.config, told.policy, background)
                gate.table.on_reload = partial(reload, router, gate, told.config, told.policy)
            router.open()
            self.places |= dict.fromkeys(here, place)
            await asyncio.Event().wait()
