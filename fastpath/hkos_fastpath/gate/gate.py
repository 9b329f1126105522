"""The one way in. Every door decodes a call and brings it here.

`Gate.enter` finds the caller's task, checks the right that the syscall table names, and records
any refusal. Only then does the call's work run.
"""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import json
from msgspec.structs import replace

from hkos.abi import syscalls
from hkos.abi.errors import Denied, KernelError, Unavailable
from hkos.abi.policy import Policy
from hkos.abi.records import Refused
from hkos.abi.syscalls import context
from hkos.abi.syscalls.coherence import MemLease
from hkos.abi.tasks import Task, gone
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.attachment import Attachment
from hkos_fastpath.gate.calling import Calling
from hkos_fastpath.gate.coherence.caching import Caching, hits
from hkos_fastpath.gate.contexts import Contexts
from hkos_fastpath.gate.entered import Emit, Entered, ignore
from hkos_fastpath.gate.holding import Holding
from hkos_fastpath.gate.inferring import Inferring
from hkos_fastpath.gate.joining import Joining
from hkos_fastpath.gate.judging import Judging
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.metering import Metering
from hkos_fastpath.gate.recalling import Recalling
from hkos_fastpath.gate.relaying import Relaying
from hkos_fastpath.gate.remembering import Remembering
from hkos_fastpath.gate.sessions import Session, Sessions
from hkos_fastpath.gate.table import Table
from hkos_fastpath.gate.tooling import Tooling
from hkos_fastpath.gate.tracing import Tracing
from hkos_fastpath.gate.understudy import Understudies
from hkos_fastpath.notes import NO_SLOT, Notes
from hkos_policies.policy import models
from hkos_policies.schema import Config

R = TypeVar("R")
Work = Callable[[Entered, Any], Awaitable[R]]

SWEEP_S = 15

_RIGHTS = {name: row.right for name, row in syscalls.TABLE.items()} | {"connect": None}
"""The proxy's `connect` is no call of the SDK's. It matches hosts against capabilities itself."""


class Gate:
    def __init__(self, router: Router, config: Config, policy: Policy, background: Background):
        self.table, self.notes = Table(router, self._on_end), Notes(router, background)
        self.attachment = Attachment(router, background)
        self.sessions = Sessions(router, self.table, background)
        table, notes = self.table, self.notes
        self.tracing, self._joining = Tracing(config, table), Joining(router, background)
        self.lifecycle = Lifecycle(
            router, policy, table, notes, self.sessions, self.tracing, background
        )
        holding = Holding(router, config, background)
        shared = router, config, table, notes, self.lifecycle, self.tracing, holding, self._joining
        judging = self.judging = Judging(*shared)
        self.metering = Metering(router, self.attachment, notes, models(config))
        self.inferring = Inferring(router, table, self.metering, judging)
        self.relaying = Relaying(router, table, self.metering, judging)
        self.tooling = Tooling(router, config, policy, table, notes, self.lifecycle)
        self.remembering = Remembering(router, table, notes, self.lifecycle, self.tracing)
        self.recalling = Recalling(router, table, notes, self.tracing, self.remembering)
        self.calling = Calling(*shared, judging, policy, self.recalling)
        parts = [self.lifecycle, self.inferring, self.tooling, self.calling, self.remembering]
        parts += [Caching(self.recalling), self.recalling]
        # Each syscall is served by the method of its name.
        self._work: dict[str, Work[Any]] = {
            name: getattr(part, name)
            for part in parts
            for name in syscalls.TABLE.keys() & dir(part)
        }
        self.understudies = Understudies(self.metering.models, table, notes)
        self._work["llm_infer"] = partial(self.understudies.serve, self.inferring.llm_infer)
        contexts = Contexts(self, router, config, background)
        self._work |= dict.fromkeys(context.TABLE, contexts.serve) | {"fork": contexts.fork}
        self.new_id = map(f"c-{secrets.token_hex(5)}{{:x}}".format, itertools.count()).__next__
        asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def syscall(
        self, session: Session, task: str, call: syscalls.Syscall[Any], emit: Emit = ignore
    ) -> Awaitable[Any]:
        name = syscalls.NAMES[type(call)]
        if name in ("login", "ctx_alloc"):
            return self._arrive(session, call)
        return self.enter(session, task, name, call, self._work[name], emit)

    async def enter(
        self,
        session: Session,
        task_id: str,
        name: str,
        call: Any,
        work: Work[R],
        emit: Emit = ignore,
        guest: str = "",
    ) -> R:
        """Run `work` as the syscall `name`. With a `guest`, the records are under that task id."""
        id, right, resource = self.new_id(), _RIGHTS[name], ""
        author = entered = None
        try:
            if not self.attachment.ready.is_set():
                await self.attachment.wait()
            if self.notes.behind:
                await self.notes.flush()
            if task_id not in session.tasks and task_id != session.run:
                raise gone(task_id[:64]).error() if session.key else _no_key()
            author = task = self.table.get(task_id)
            if guest:
                author = replace(task, id=guest, slot=NO_SLOT)
            resource = self._resource(task, right, call)
            if name != "exit":
                await self.table.check(task, (right, resource) if right else None)
            entered = Entered(id, session, task, author, resource, emit)
            return await work(entered, call)
        except KernelError as error:
            if not error.recorded and self.attachment.ready.is_set():
                parts = {"reason": [json.encode(str(error))]}
                if isinstance(call, syscalls.ToolInvoke) and author:
                    parts["args"] = [call.args]
                elif isinstance(call, MemLease):
                    parts |= hits(call)
                resource = entered.resource if entered else resource
                refused = Refused(right or name, resource, type(error).__name__)
                self.notes.add(refused, id, entered.author if entered else author, **parts)
            raise

    async def close(self) -> None:
        """Leave the core with nothing to forfeit and nothing to miss."""
        if self.attachment.ready.is_set():
            with suppress(Unavailable):
                await self.attachment.leases.hand_back()
                await self.notes.flush()

    async def _arrive(self, session: Session, call: Any) -> syscalls.Started | None:
        """The two calls that come before there is a task. The core judges and records both."""
        await self.attachment.wait()
        if isinstance(call, syscalls.Login):
            await self.lifecycle.login(self.new_id(), session, call)
            return None
        if not session.key:
            raise _no_key()
        if session.run is None:
            return await self.lifecycle.start(self.new_id(), session, None, call)
        # The run is the task. Asking for anything of one's own makes a child of it.
        work = self.lifecycle.join if call == syscalls.CtxAlloc() else self._work["fork"]
        return await self.enter(session, session.run, "fork", call, work)

    def _resource(self, task: Task, right: str | None, call: Any) -> str:
        match right:
            case "infer":
                return self.metering.resolve(call.model)
            case "read":
                return namespaces.exact(task.domain, task.agent, call.key, call.domain)
            case "write":
                return namespaces.exact(task.domain, task.agent, call.key)
            case "call":
                return str(call.tool)
        return ""

    def _on_end(self, task: Task) -> None:
        self.sessions.forget(task.id)
        self.attachment.leases.end(task.id)
        self.tracing.forget(task)

    def _sweep(self) -> None:
        if self.attachment.ready.is_set():
            self.sessions.sweep()
            self.attachment.leases.sweep()
            self.tracing.sweep()
            self._joining.sweep()
        asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)


def _no_key() -> Denied:
    return Denied("this connection has given no key; log in first")
