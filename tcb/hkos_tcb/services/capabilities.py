"""Serves the capability machine, and keeps the gate's copy of its table current."""

import math
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Denied, Invalid, KernelError, Refusal, Unavailable
from hkos.abi.tasks import Task, check, gone
from hkos.router import Router
from hkos_tcb.capabilities import Capabilities, digest
from hkos_tcb.journal import Journal

Ordered = ev.TaskEnded | ev.KeyRevoked | ev.Revoked | ev.Paused | ev.Resumed

MAX_REASON_CHARS = 200
RECORDED_BAD_KEYS, PER_S = 60, 60
"""Anybody on the host can give a bad key, and must not be able to fill the disk by it."""


class Service:
    def __init__(self, router: Router, journal: Journal, state: Capabilities) -> None:
        self._router, self._journal, self._state = router, journal, state
        self._bad_keys = deque([-math.inf] * RECORDED_BAD_KEYS, RECORDED_BAD_KEYS)
        journal.machines.append(self._state.apply)
        router.serve({core.Check: self.check}, to=["gate", "ledger", "admission"])
        router.serve({core.Identify: self.identify, core.Attach: self.attach}, to=["gate"])
        router.serve(
            {core.Start: self.start, core.End: self.end, core.Taint: self.taint}, to=["gate"]
        )
        router.serve({core.CreateKey: self.create_key, core.RevokeKey: self.revoke_key})
        router.serve({core.Revoke: self.revoke, core.Reload: self.reload})
        router.serve({core.Declare: self.declare})
        router.serve({core.Launch: self.launch, core.Pause: self.pause, core.Attest: self.attest})

    async def check(self, call: core.Check) -> Task:
        task = self._live(call.task)
        if why := check(task, self._state.rights[task.id], call.need, now_ns=time.time_ns()):
            raise why.error()
        return task

    async def identify(self, call: core.Identify) -> tuple[str, str]:
        if isinstance(key := self._state.identify(call.key), Refusal):
            if time.monotonic() - self._bad_keys[0] < PER_S:
                raise replace(key, recorded=True).error()
            self._bad_keys.append(time.monotonic())
            # Only the id in a key of our own making is safe to log.
            id = re.match(r"hkos-(k-[0-9a-f]{12})-", call.key)
            await self._journal.refuse(key, ("login", id[1] if id else ""), call.call, None)
        return key.key, key.agent

    async def attach(self, _: core.Attach) -> None:
        await self._journal.record(ev.Attached())
        await self._router.call(core.Push(dict(self._state.tasks), whole=True))

    async def start(self, call: core.Start, uid: int | None = None) -> str:
        parent = None if call.parent is None else self._live(call.parent)
        id = call.id or _new_id("t")
        seal = core.Seal(parent.slot if parent else None, {"goal": [call.goal]}, id)
        slot, sealed = await self._router.call(seal)
        event = self._state.decide_start(call, id, slot, now_ns=(now_ns := time.time_ns()))
        if isinstance(event, Refusal):
            await self._journal.refuse(event, ("start", ""), call.call, parent)
        fact = ev.record(event, call.call, event.task, sealed, now_ns, uid)
        await self._announce(fact, [id])
        return id

    async def launch(self, call: core.Launch) -> tuple[str, Task, dict[str, Any]]:
        key = await self.create_key(call, run := _new_id("t"))
        try:
            await self.start(core.Start("", key, None, call.command, id=run), call.uid)
        except KernelError:
            if made := self._state.keys.get(digest(key)):
                await self.revoke_key(core.RevokeKey(made.key))
            raise
        return key, self._live(run), self._state.policy.agents[call.agent].confinement

    async def end(self, call: core.End) -> bool:
        task = self._live(call.task, call.uid)
        ended = ev.TaskEnded(self._state.subtree(task.id), call.reason[:MAX_REASON_CHARS])
        return await self._order(ended, task, call)

    async def pause(self, call: core.Pause) -> bool:
        task = self._live(call.task, call.uid)
        return await self._order(self._state.decide_pause(task, call.paused), task, call)

    async def attest(self, call: core.Attest) -> None:
        if task := self._state.find_unreviewed(call.task, call.uid):
            _, sealed = await self._journal.seal(task.slot, changes=call.changes)
        if not (task and task.id in self._state.unreviewed):
            raise Invalid(f"this kernel knows of no workspace of yours that waits as {call.task}")
        await self._journal.record(ev.Reviewed(call.step), "", task, sealed, call.uid)

    async def taint(self, call: core.Taint) -> None:
        event = self._state.decide_taint(task := self._live(call.task), call.labels)
        await self._journal.record(event, call.call, task)
        await self._push(event.tasks)

    async def create_key(self, call: core.CreateKey | core.Launch, run: str = "") -> str:
        if not self._state.runs(call.uid, call.agent):
            known = ", ".join(a for a in self._state.policy.agents if self._state.runs(call.uid, a))
            raise Denied(
                f'you may run no agent called "{call.agent}"; yours are: {known or "none"}'
            )
        key = f"hkos-{(id := _new_id('k'))}-{secrets.token_hex(24)}"
        holder = None if call.uid == os.getuid() else call.uid
        event = ev.KeyCreated(id, call.agent, digest(key), holder, run)
        fact = ev.Record(time.time_ns(), event, agent=call.agent, uid=call.uid)
        await self._journal.commit(fact, durable=not run)  # A run's start follows it.
        return key

    async def revoke_key(self, call: core.RevokeKey) -> None:
        await self._order(self._state.decide_revoke_key(call.key, call.uid), None, call)

    async def revoke(self, call: core.Revoke) -> None:
        holder = self._state.tasks.get(call.capability.rpartition(".")[0])
        await self._order(self._state.decide_revoke(call.capability, call.uid), holder, call)

    async def reload(self, call: core.Reload) -> None:
        await self._announce(ev.Record(time.time_ns(), ev.Reloaded(call.policy)), [])
        await self._router.call(core.Push(dict(self._state.tasks), True, call.config))

    async def declare(self, call: core.Declare) -> None:
        slots = call.event.slots if isinstance(call.event, ev.Erased) else []
        if live := next((task for task in self._state.tasks.values() if task.slot in slots), None):
            raise Invalid(f"task {live.id} is still live; end it first, with hkos kill {live.id}")
        await self._announce(ev.Record(time.time_ns(), call.event, uid=call.uid), [], *call.stale)

    def _live(self, id: str, uid: int | None = None) -> Task:
        if task := self._state.find(id, uid):
            return task
        if uid is None:
            raise gone(id).error()
        raise Invalid(f"no live task of yours is called {id}; see hkos ps")

    async def _order(self, event: Ordered | Refusal, task: Task | None, by: core.Order) -> bool:
        if isinstance(event, Refusal):
            raise event.error()
        fact = ev.record(event, "", task, {}, time.time_ns(), by.uid)
        return await self._announce(fact, event.tasks)

    async def _announce(self, fact: ev.Record, tasks: list[str], *stale: str) -> bool:
        await self._journal.commit(fact)
        await self._router.call(core.Follow(fact))
        await self._router.call(core.Heed(fact))
        return await self._push(tasks, *stale)

    async def _push(self, tasks: Iterable[str], *stale: str) -> bool:
        # A gate that is away serves nothing, and takes the whole table when it is back.
        if self._router.reaches("gate"):
            with suppress(Unavailable):
                now = {id: self._state.tasks.get(id) for id in tasks}
                return await self._router.call(core.Push(now, stale=list(stale)))
        return False


def _new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(6)}"
