"""Which task an HTTP request belongs to.

`x-hkos-task` names one. Otherwise each conversation is a task. Most never go past their first
request, so that request is a *guest*: it has its own task id and sealing key in the log, but uses
the rights and the lease of its key's standing task. It becomes a task of the core's when the
conversation goes on, or when one of its tool calls must be priced.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass

from hkos.abi import syscalls
from hkos.abi.errors import Denied
from hkos.abi.tasks import AT_MCP
from hkos_fastpath.background import Background
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.gate import Gate
from hkos_fastpath.gate.http.exchange import Exchange, Rejected
from hkos_fastpath.gate.sessions import Session

IDLE_S = 600
MAX_TASKS_PER_KEY = 2000
"""Past this, the task that has been idle longest is closed early."""
REMEMBERED_CONVERSATIONS = 20_000
MAX_NAME_CHARS = 256
STANDING = "requests that belong to no other task"


@dataclass(slots=True)
class _Use:
    busy: int = 0
    at: float = 0


class Caller:
    """Whoever holds one key."""

    def __init__(self, gate: Gate, background: Background, session: Session) -> None:
        self._gate, self._background, self.session = gate, background, session
        self.bytes_in_flight = 0
        self._named: dict[str, str] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._uses: dict[str, _Use] = {}
        """Least lately used first. A task that is here but not in the session was revoked."""
        self._young: dict[Hashable, str] = {}
        self._old: dict[Hashable, str] = {}
        self._ids = map(f"t-{secrets.token_hex(5)}{{:x}}".format, itertools.count())

    @property
    def standing(self) -> str | None:
        task = self._named.get(STANDING)
        return task if task in self.session.tasks else None

    async def named(self, name: str) -> str:
        """The task of this name, started if need be. One that was revoked stays so until idle."""
        if name not in self._named or (name == STANDING and not self.standing) or self._spent(name):
            if name not in self._starting:
                self._starting[name] = self._background.start(self._start(name))
            await asyncio.shield(self._starting[name])
        return self._named[name]

    def new_guest(self) -> str:
        return next(self._ids)

    def recall(self, turn: Hashable) -> str | None:
        """The conversation that had reached `turn`."""
        return self._young.get(turn) or self._old.get(turn)

    def remember(self, turn: Hashable, task: str) -> None:
        if len(self._young) >= REMEMBERED_CONVERSATIONS:
            self._young, self._old = {}, self._young
        self._young[turn] = task

    def knows(self, task: str) -> bool:
        return task in self._uses

    async def adopt(self, guest: str) -> None:
        def work(entered: Entered, _: None) -> Awaitable[None]:
            return self._gate.lifecycle.adopt(entered)

        await self._gate.enter(
            self.session, await self.named(STANDING), "exit", None, work, guest=guest
        )
        self.touch(guest, 0)

    def touch(self, task: str, busy: int) -> None:
        """Note that a call on `task` has begun (1) or ended (-1)."""
        use = self._uses[task] = self._uses.pop(task) if task in self._uses else _Use()
        use.busy, use.at = use.busy + busy, time.monotonic()
        if len(self._uses) > MAX_TASKS_PER_KEY:
            self._close(next((t for t in self._uses if t != task and self._is_idle(t)), ""))

    def sweep(self) -> bool:
        """Close what is idle. False once nothing is left."""
        for task, use in list(self._uses.items()):
            if self._is_idle(task) and time.monotonic() - use.at > IDLE_S:
                self._close(task)
        return bool(self._uses or self._starting)

    def _is_idle(self, id: str) -> bool:
        """A paused task is kept, or its name would soon start a new one that is not paused."""
        task = self._gate.table.tasks.get(id)
        return not (self._uses[id].busy or (task and task.paused))

    def _spent(self, name: str) -> bool:
        """Whether it has run out of time, and its caller, who never named it, cannot change it."""
        task = self._gate.table.tasks.get(self._named[name])
        return name == AT_MCP and bool(task and 0 < (task.deadline_ns or 0) <= time.time_ns())

    async def _start(self, name: str) -> None:
        try:
            started = await self._gate.syscall(self.session, "", syscalls.CtxAlloc(goal=name))
            self._named[name] = started.task
            self.touch(started.task, 0)
        finally:
            del self._starting[name]

    def _close(self, task: str) -> None:
        if self._uses.pop(task, None):
            self._named = {name: id for name, id in self._named.items() if id != task}
            self._gate.sessions.end(task, "idle")


class _Confined(Caller):
    """A program under `hkos run`. Whatever it names, the run is its task."""

    @property
    def standing(self) -> str:
        return self.session.run or ""

    async def named(self, name: str) -> str:
        return self.standing

    def touch(self, task: str, busy: int) -> None:
        """It is never closed for being idle."""


class Callers:
    def __init__(self, gate: Gate, background: Background) -> None:
        self._gate, self._background = gate, background
        self._by_key: dict[str, Caller] = {}
        self._sweep()

    def confined(self, run: Session) -> Caller:
        return _Confined(self._gate, self._background, run)

    async def identify(self, exchange: Exchange) -> Caller:
        """The caller has a standing task, which is how a revoked key shows."""
        key = exchange.key
        if (caller := self._by_key.get(key)) and caller.standing:
            return caller
        try:
            if not 0 < len(key) <= 512:
                raise Denied("no key was given; make one with hkos key create AGENT")
            await self._gate.syscall(session := Session(), "", syscalls.Login(key))
            caller = self._by_key.setdefault(key, Caller(self._gate, self._background, session))
            await caller.named(STANDING)
        except Denied as refusal:
            raise Rejected(401, "Denied", str(refusal)) from None
        return caller

    def _sweep(self) -> None:
        if self._gate.attachment.ready.is_set():
            self._by_key = {key: caller for key, caller in self._by_key.items() if caller.sweep()}
        asyncio.get_running_loop().call_later(IDLE_S / 20, self._sweep)


def task_name(exchange: Exchange) -> str:
    name = exchange.header(b"x-hkos-task")
    if len(name) > MAX_NAME_CHARS:
        raise Rejected(400, "Invalid", f"x-hkos-task may have {MAX_NAME_CHARS} characters")
    return name and f"x-hkos-task: {name}"
