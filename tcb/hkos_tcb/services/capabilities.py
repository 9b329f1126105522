"""Serves the capability machine, and keeps the gate's copy of its table current."""

import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal, Unavailable
from hkos.abi.tasks import Task, check, gone
from hkos.router import Router
from hkos_tcb.capabilities import Capabilities, digest
from hkos_tcb.journal import Journal


class Service:
    def __init__(self, router: Router, journal: Journal) -> None:
        self._router, self._journal, self._state = router, journal, Capabilities()
        journal.machines.append(self._state.apply)
        router.serve({core.Check: self.check}, to=["gate", "ledger", "admission"])
        router.serve({core.Identify: self.identify, core.Attach: self.attach}, to=["gate"])
        router.serve(
            {core.Start: self.start, core.End: self.end, core.Taint: self.taint}, to=["gate"]
        )
        router.serve({core.CreateKey: self.create_key, core.RevokeKey: self.revoke_key})
        router.serve({core.Revoke: self.revoke, core.Reload: self.reload})

    async def check(self, call: core.Check) -> Task:
        task = self._live(call.task)
        if why := check(task, self._state.rights[task.id], call.need, now_ns=time.time_ns()):
            raise why.error()
        return task

    async def identify(self, call: core.Identify) -> tuple[str, str]:
        if isinstance(key := self._state.identify(call.key), Refusal):
            # Only the id in a key of our own making is safe to log.
            id = re.match(r"hkos-(k-[0-9a-f]{12})-", call.key)
            await self._journal.refuse(key, ("login", id[1] if id else ""), call.call, None)
        return key.key, key.agent

    async def attach(self, _: core.Attach) -> None:
        await self._journal.record(ev.Attached())
        await self._router.call(core.Push(dict(self._state.tasks), whole=True))

    async def start(self, call: core.Start) -> str:
        parent = None if call.parent is None else self._live(call.parent)
        id = call.id or f"t-{secrets.token_hex(6)}"
        seal = core.Seal(parent.slot if parent else None, {"goal": [call.goal]}, id)
        slot, sealed = await self._router.call(seal)
        event = self._state.decide_start(call, id, slot, now_ns=time.time_ns())
        if isinstance(event, Refusal):
            await self._journal.refuse(event, ("start", ""), call.call, parent)
        await self._announce(ev.record(event, call.call, event.task, sealed, time.time_ns()), [id])
        return id

    async def end(self, call: core.End) -> None:
        task = self._live(call.task)
        await self._end(ev.TaskEnded(self._state.subtree(task.id), call.reason), task)

    async def taint(self, call: core.Taint) -> None:
        event = self._state.decide_taint(task := self._live(call.task), call.labels)
        await self._journal.record(event, call.call, task)
        await self._push(event.tasks)

    async def create_key(self, call: core.CreateKey) -> str:
        if call.agent not in self._state.policy.agents:
            known = ", ".join(self._state.policy.agents) or "none"
            raise Invalid(f'the configuration has no agent "{call.agent}"; it has: {known}')
        id = f"k-{secrets.token_hex(6)}"
        key = f"hkos-{id}-{secrets.token_hex(24)}"
        await self._journal.record(ev.KeyCreated(id, call.agent, digest(key)))
        return key

    async def revoke_key(self, call: core.RevokeKey) -> None:
        if isinstance(event := self._state.decide_revoke_key(call.key), Refusal):
            raise event.error()
        await self._end(event, None)

    async def revoke(self, call: core.Revoke) -> None:
        if isinstance(event := self._state.decide_revoke(call.capability), Refusal):
            raise event.error()
        await self._journal.record(event, task=self._live(event.tasks[0]))
        await self._push(event.tasks)

    async def reload(self, call: core.Reload) -> None:
        await self._announce(ev.Record(time.time_ns(), ev.Reloaded(call.policy)), [])
        await self._router.call(core.Push(dict(self._state.tasks), True, call.config))

    def _live(self, task: str) -> Task:
        if task not in self._state.tasks:
            raise gone(task).error()
        return self._state.tasks[task]

    async def _end(self, event: ev.TaskEnded | ev.KeyRevoked, task: Task | None) -> None:
        await self._announce(ev.record(event, "", task, {}, time.time_ns()), event.tasks)

    async def _announce(self, fact: ev.Record, tasks: list[str]) -> None:
        await self._journal.commit(fact)
        await self._router.call(core.Follow(fact))
        await self._push(tasks)

    async def _push(self, tasks: Iterable[str]) -> None:
        # A gate that is away serves nothing, and takes the whole table when it is back.
        if self._router.reaches("gate"):
            with suppress(Unavailable):
                await self._router.call(core.Push({id: self._state.tasks.get(id) for id in tasks}))
