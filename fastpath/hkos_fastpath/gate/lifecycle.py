"""The calls that begin, label and end tasks."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec import json

from hkos.abi import core, syscalls
from hkos.abi.errors import Denied, Invalid
from hkos.abi.policy import SCALE, Policy, Right, Unit
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.sessions import Session, Sessions
from hkos_fastpath.gate.table import Table
from hkos_fastpath.gate.tracing import Tracing
from hkos_fastpath.notes import Notes


class Lifecycle:
    def __init__(
        self,
        router: Router,
        policy: Policy,
        table: Table,
        notes: Notes,
        sessions: Sessions,
        tracing: Tracing,
        background: Background,
    ) -> None:
        self._call, self._policy, self._table = router.call, policy, table
        self._notes, self._sessions, self._background = notes, sessions, background
        self._tracing = tracing
        self._adopting: dict[str, asyncio.Task[None]] = {}
        self._tainting = WeakValueDictionary[str, asyncio.Lock]()

    async def login(self, id: str, session: Session, call: syscalls.Login) -> None:
        key = session.key if session.run else call.key  # In a run, the door says who it is.
        key_id, agent = await self._call(core.Identify(id, key))
        if session.key and not session.run:
            raise Invalid("this connection has a key already; open another")
        session.key, session.agent = key, agent
        for task in map(self._table.tasks.get, call.resume):
            if task and task.key == key_id and task.id != session.run:
                self._sessions.hold(session, task.id)

    async def start(
        self,
        id: str,
        session: Session,
        parent: Task | None,
        call: syscalls.CtxAlloc,
        named: str | None = None,
    ) -> syscalls.Started:
        if session.agent not in self._policy.agents:
            raise Denied(f'agent "{session.agent}" is no longer in the policy; ask an operator')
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
            named,
        )
        self._sessions.hold(session, task := await self._call(start))
        if (
            call.goal
            and task in self._table.tasks
            and (seen := self._tracing.of(self._table.get(task)))
        ):
            seen.add_goal(call.goal)
        return syscalls.Started(task, agent, domain)

    async def fork(self, entered: Entered, call: syscalls.Fork) -> syscalls.Started:
        return await self.start(entered.id, entered.session, entered.task, call)

    async def join(self, entered: Entered, _: syscalls.Fork) -> syscalls.Started:
        return syscalls.Started(entered.task.id, entered.task.agent, entered.task.domain)

    async def exit(self, entered: Entered, _: syscalls.Exit) -> None:
        await self._notes.flush()
        if entered.task.id != entered.session.run:  # That one ends with its program.
            await self._call(core.End(entered.task.id, "exited"))

    async def adopt(self, entered: Entered) -> None:
        """Make the call's author a task of the core's, if it is still a guest."""
        guest = entered.author.id
        if guest not in self._table.tasks and guest != entered.task.id:
            if guest not in self._adopting:
                self._adopting[guest] = self._background.start(self._adopt(entered))
            await asyncio.shield(self._adopting[guest])
        entered.author = self._table.get(guest)

    async def _adopt(self, entered: Entered) -> None:
        try:
            await self._notes.flush()
            await self.start(
                entered.id, entered.session, None, syscalls.CtxAlloc(), entered.author.id
            )
        finally:
            del self._adopting[entered.author.id]

    async def taint(self, entered: Entered, labels: Iterable[str]) -> None:
        """Label the task, durably, before it sees the content that carries these labels."""
        # Labels are the whole tree's. A child may have ended while its effect ran.
        root = entered.author.root
        if lacking := self._lacks(root, labels):
            self._tracing.mark(entered.author, lacking)
            async with self._tainting.setdefault(root, asyncio.Lock()):
                if new := self._lacks(root, labels):
                    await self._notes.flush()
                    with suppress(Denied):  # It has ended meanwhile, and can pass nothing on.
                        await self._call(core.Taint(entered.id, root, new))

    def _lacks(self, id: str, labels: Iterable[str]) -> list[str]:
        task = self._table.tasks.get(id)
        return [label for label in labels if label not in task.labels] if task else []
