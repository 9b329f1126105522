"""The one way in. Every door decodes a syscall and brings it here.

`Gate.syscall` finds the caller's task, checks the right that the syscall table names, and records
any refusal. Only then does the method of the same name run.
"""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import DecodeError, json

from hkos.abi import arguments, core, syscalls
from hkos.abi.chat import Reply, ToolSpec
from hkos.abi.errors import Denied, InDoubt, Invalid, KernelError, ToolFailed, Unavailable
from hkos.abi.policy import SCALE, Policy, Right, Unit
from hkos.abi.records import Invoked, Read, Refused
from hkos.abi.tasks import Task, gone
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.background import Background
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.attachment import Attachment
from hkos_fastpath.gate.inferring import Emit, Inferring
from hkos_fastpath.gate.notes import Notes
from hkos_fastpath.gate.sessions import Session, Sessions
from hkos_fastpath.gate.table import Table
from hkos_policies.policy import models
from hkos_policies.schema import Config

UNTRUSTED = "untrusted"
SWEEP_S = 15


@dataclass(slots=True)
class Entered:
    """A call that has passed the check."""

    id: str
    session: Session
    task: Task
    resource: str
    emit: Emit


class Gate:
    def __init__(self, router: Router, config: Config, policy: Policy, background: Background):
        self._router, self._call, self._policy = router, router.call, policy
        self._tools = config.tools
        self._table = Table(router, self._on_end)
        self._notes = Notes(router, background)
        self.attachment = Attachment(router, background)
        self.sessions = Sessions(router, self._table, background)
        self._inferring = Inferring(router, self.attachment, self._notes, models(config))
        self._ids = map(f"c-{secrets.token_hex(5)}{{:x}}".format, itertools.count())
        self._handlers: dict[str, Callable[[Entered, Any], Awaitable[Any]]] = {
            name: getattr(self, name) for name in syscalls.TABLE.keys() - {"login", "ctx_alloc"}
        }
        asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    async def syscall(
        self, session: Session, task_id: str, call: syscalls.Syscall[Any], emit: Emit
    ) -> Any:
        id, name, task, resource = next(self._ids), syscalls.NAMES[type(call)], None, ""
        right = syscalls.TABLE[name].right
        try:
            if not self.attachment.ready.is_set():
                await self.attachment.wait()
            if self._notes.behind:
                await self._notes.flush()
            if isinstance(call, syscalls.Login):
                return await self._login(id, session, call)
            if not session.key:
                raise Denied("this connection has given no key; log in first")
            if type(call) is syscalls.CtxAlloc:
                return await self._start(id, session, None, call)
            if task_id not in session.tasks:
                raise gone(task_id[:64]).error()
            task = self._table.get(task_id)
            resource = self._resource(task, call)
            if name != "exit":
                await self._table.check(task, (right, resource) if right else None)
            return await self._handlers[name](Entered(id, session, task, resource, emit), call)
        except KernelError as error:
            if not error.recorded and self.attachment.ready.is_set():
                parts = {"reason": [json.encode(str(error))]}
                if isinstance(call, syscalls.ToolInvoke) and task:
                    parts["args"] = [call.args]
                self._notes.add(
                    Refused(right or name, resource, type(error).__name__), id, task, **parts
                )
            raise

    async def close(self) -> None:
        """Leave the core with nothing to forfeit and nothing to miss."""
        if self.attachment.ready.is_set():
            with suppress(Unavailable):
                await self.attachment.leases.hand_back()
                await self._notes.flush()

    async def fork(self, entered: Entered, call: syscalls.Fork) -> syscalls.Started:
        return await self._start(entered.id, entered.session, entered.task, call)

    async def exit(self, entered: Entered, _: syscalls.Exit) -> None:
        await self._notes.flush()
        await self._call(core.End(entered.task.id, "exited"))

    async def llm_infer(self, entered: Entered, call: syscalls.LlmInfer) -> Reply:
        emit = entered.emit if call.stream else None
        async with self._table.while_alive(entered.task):
            return await self._inferring.infer(
                entered.id, entered.task, call.model, call.prompt, emit
            )

    async def tool_list(self, entered: Entered, _: syscalls.ToolList) -> list[ToolSpec]:
        task = self._table.get(entered.task.id)
        names = [name for name in self._tools if self._table.rights[task.id].find("call", name)]
        async with self._table.while_alive(task):
            return [await self._call(calls.Describe(task.domain, name)) for name in names]

    async def tool_invoke(self, entered: Entered, call: syscalls.ToolInvoke) -> bytes:
        effect = self._tools[call.tool].effect if call.tool in self._tools else "irreversible"
        if effect == "irreversible" or (effect == "reversible" and call.key):
            return await self.irrev_commit(entered, call)
        task, args = entered.task, _canonical(call.args)
        try:
            async with self._table.while_alive(task):
                result = await self._call(
                    calls.Invoke(entered.id, task.id, task.domain, call.tool, args)
                )
        except (ToolFailed, asyncio.CancelledError) as error:
            why = json.encode(str(error) or "the caller left")
            self._notes.add(Invoked(call.tool, True), entered.id, task, args=[args], result=[why])
            if isinstance(error, ToolFailed):
                error.recorded = True
                await self._taint(entered, [UNTRUSTED])
            raise
        self._notes.add(Invoked(call.tool), entered.id, task, args=[args], result=[result])
        await self._taint(entered, [UNTRUSTED])
        return result

    async def irrev_commit(self, entered: Entered, call: syscalls.ToolInvoke) -> bytes:
        if call.tool not in self._tools:
            raise Invalid(f'no tool is called "{call.tool}"; task.tools() lists those that are')
        id, task, args = entered.id, entered.task, _canonical(call.args)
        await self._notes.flush()  # causes first
        try:
            result = await self._call(
                calls.Commit(id, task.id, task.domain, call.tool, args, task.agent, call.key)
            )
        except (ToolFailed, InDoubt):
            with suppress(Unavailable):
                await self._taint(entered, [UNTRUSTED])
            raise
        except Unavailable as error:
            if self._router.reaches("tools"):
                raise
            raise InDoubt(f"{call.tool} (effect {id}) is in doubt: {error}", id) from None
        try:
            await self._taint(entered, [UNTRUSTED])
        except Unavailable as error:
            raise InDoubt(f"{call.tool} ran, but its result is held back: {error}", id) from None
        return result

    async def mem_read(self, entered: Entered, _: syscalls.MemRead) -> syscalls.Stored:
        load = core.Load(entered.id, entered.task.id, entered.resource)
        if load.key.startswith(f"{entered.task.domain}/"):
            value, cached = await self._call(calls.Get(load))
            if cached:
                self._notes.add(Read(load.key, value.version), entered.id, entered.task)
        else:
            value = await self._call(load)
        if value.labels:
            await self._taint(entered, value.labels)
        return syscalls.Stored(value.json, value.version, list(value.labels))

    async def mem_write(self, entered: Entered, call: syscalls.MemWrite) -> int:
        value = _checked(call.value)
        write = core.Write(entered.id, entered.task.id, entered.resource, value, call.if_version)
        return await self._call(calls.Put(write))

    async def checkpoint(self, entered: Entered, call: syscalls.Checkpoint) -> str:
        await self._notes.flush()
        await self._call(core.Mark(entered.id, entered.task.id, _checked(call.state)))
        return entered.id

    async def restore(self, entered: Entered, call: syscalls.Restore) -> bytes | None:
        task = entered.task
        rewind = core.Rewind(entered.id, task.id, call.checkpoint)
        state = await self._call(calls.PutBack(rewind, namespaces.own(task.domain, task.agent)))
        await self._taint(entered, state.labels)
        return state.json

    def _resource(self, task: Task, call: syscalls.Syscall[Any]) -> str:
        match call:
            case syscalls.MemRead():
                return namespaces.exact(task.domain, task.agent, call.key, call.domain)
            case syscalls.MemWrite():
                return namespaces.exact(task.domain, task.agent, call.key)
            case syscalls.ToolInvoke():
                return call.tool
            case syscalls.LlmInfer():
                return self._inferring.resolve(call.model)
        return ""

    async def _login(self, id: str, session: Session, call: syscalls.Login) -> None:
        key_id, agent = await self._call(core.Identify(id, call.key))
        if session.key:
            raise Invalid("this connection has a key already; open another")
        session.key, session.agent = call.key, agent
        for task in map(self._table.tasks.get, call.resume):
            if task and task.key == key_id:
                self.sessions.hold(session, task.id)

    async def _start(
        self, id: str, session: Session, parent: Task | None, call: syscalls.CtxAlloc
    ) -> syscalls.Started:
        agent, domain = session.agent, self._policy.agents[session.agent].domain

        def keys(patterns: list[str] | None) -> list[str] | None:
            return patterns and [namespaces.pattern(domain, agent, key) for key in patterns]

        only: dict[Right, list[str] | None] = {"call": call.tools, "infer": call.models}
        only |= {"read": keys(call.reads), "write": keys(call.writes)}
        budgets: dict[Unit, int | None] = {"tokens": call.token_budget}
        budgets["risk"] = None if call.risk_budget is None else round(call.risk_budget * SCALE)
        start = core.Start(
            id,
            session.key,
            parent.id if parent else None,
            json.encode(call.goal),
            {right: names for right, names in only.items() if names is not None},
            {unit: amount for unit, amount in budgets.items() if amount is not None},
            call.context_budget,
            None if call.time_budget is None else int(call.time_budget * 1e9),
            None if call.priority is None else syscalls.PRIORITIES.index(call.priority),
        )
        self.sessions.hold(session, task := await self._call(start))
        return syscalls.Started(task, agent, domain)

    async def _taint(self, entered: Entered, labels: Iterable[str]) -> None:
        """Label the task, durably, before it sees the content that carries these labels."""
        task = self._table.tasks.get(entered.task.id)
        if task and (new := [label for label in labels if label not in task.labels]):
            await self._notes.flush()
            with suppress(Denied):  # It has ended meanwhile, and can pass nothing on.
                await self._call(core.Taint(entered.id, task.id, new))

    def _on_end(self, task: str) -> None:
        self.sessions.forget(task)
        self.attachment.leases.end(task)

    def _sweep(self) -> None:
        if self.attachment.ready.is_set():
            self.sessions.sweep()
            self.attachment.leases.sweep()
        asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)


def _canonical(args: bytes) -> bytes:
    """One spelling for one meaning, so that the tool gets exactly what was judged."""
    return json.encode(arguments.parse(args), order="sorted")


def _checked(value: bytes) -> bytes:
    try:
        arguments.check_depth(json.decode(value))
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"a value must be JSON: {error}") from None
    return value
