"""Serves admission. It checks every capability again, whatever the fast path did."""

import hmac
import time

from msgspec import msgpack
from msgspec.structs import replace

from hkos.abi import arguments, core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_tcb.admission import Admission
from hkos_tcb.journal import Journal
from hkos_tcb.vault import slot_of


class Service:
    def __init__(self, router: Router, journal: Journal, digest_key: bytes) -> None:
        self._call, self._journal, self._state = router.call, journal, Admission()
        self._digest_key = digest_key
        journal.machines.append(self._state.apply)
        router.serve({core.Judge: self.judge, core.Release: self.release}, to=["gate", "tools"])
        router.serve({core.Reserve: self.reserve, core.Pin: self.pin}, to=["tools"])
        router.serve({core.Dispatch: self.dispatch, core.Settle: self.settle}, to=["tools"])
        router.serve({core.Abandon: self.abandon}, to=["tools"])
        router.serve({core.Lease: self.lease, core.Forfeit: self.forfeit}, to=["gate"])
        router.serve({core.Follow: self.follow, core.Accept: self.accept}, to=["capabilities"])

    async def judge(self, call: core.Judge) -> None:
        task = await self._call(core.Check(call.task, ("call", call.tool)))
        if isinstance(why := self._state.price(call.tool, arguments.parse(call.args)), Refusal):
            await self._journal.refuse(why, ("call", call.tool), call.call, task, args=call.args)

    async def reserve(self, call: core.Reserve) -> bytes | None:
        task, args = await self._authorised(call), arguments.parse(call.args)
        _, sealed = await self._journal.seal(task.slot, args=call.args)
        key = None if call.key is None else self._digest(task.agent, call.key)
        asked = ev.Reserved(call.tool, 0, task.limits["risk"], self._fingerprint(call, task), key)
        event = self._state.decide_reserve(call.call, asked, args, now_ns=(now := time.time_ns()))
        if isinstance(event, Refusal):
            await self._journal.refuse(event, ("call", call.tool), call.call, task, args=call.args)
        first = self._state.by_key.get(key or "")
        # A reservation need not wait for the disk: its dispatch comes later in the same log.
        await self._journal.commit(
            ev.record(event, call.call, task, sealed, now), durable=bool(first)
        )
        return await self._call(core.Unseal(first.result)) if first else None

    async def release(self, call: core.Release) -> None:
        await self.reserve(call)
        reserved = self._state.open[call.call].record
        event = ev.Settled("released")
        await self._journal.commit(replace(reserved, at_ns=time.time_ns(), event=event, sealed={}))

    async def pin(self, call: core.Pin) -> bool:
        _, sealed = await self._journal.seal(core.HOST_SLOT, description=call.description)
        digest = self._digest(call.description)
        if event := self._state.decide_pin(call.tool, digest):
            await self._journal.record(event, sealed=sealed)
        return self._state.pinned[call.tool] == digest

    async def accept(self, call: core.Accept) -> None:
        if self._state.suspended.get(call.tool) != call.digest:
            raise Invalid(f"{call.tool} is not suspended with that description; see hkos tools")
        await self._journal.record(ev.Pinned(call.tool, call.digest))

    async def dispatch(self, call: core.Dispatch) -> None:
        task = await self._authorised(call)
        event = self._state.decide_dispatch(call.call, task, self._fingerprint(call, task))
        if isinstance(event, Refusal):
            raise event.error()
        await self._journal.record(event, call.call, task)

    async def settle(self, call: core.Settle) -> None:
        if effect := self._state.open.get(call.call):
            slot = slot_of(effect.record.sealed["args"][0])
            _, sealed = await self._journal.seal(slot, result=call.result)
            if event := self._state.decide_settle(call.call, call.outcome):
                fact = replace(effect.record, at_ns=time.time_ns(), event=event, sealed=sealed)
                await self._journal.commit(fact)

    async def abandon(self, call: core.Abandon) -> None:
        for lost in sorted(self._state.open.keys() - set(call.running)):
            await self.settle(core.Settle(lost, "in_doubt", b'"the kernel was cut off"'))

    async def lease(self, call: core.Lease) -> core.Grant:
        if not (call.used >= 0 and 0 <= call.need <= call.want):
            raise Invalid("a lease counts tokens, and cannot go below zero")
        last, terms = self._state.leases.get(call.task, (None, ev.Leased({}, 0, 0)))
        # A lease may shrink after its task has ended, but only a live task's may grow.
        if last is None or call.want > terms.held:
            task = await self._call(core.Check(call.task))
            terms = replace(terms, limits=task.limits["tokens"])
            last = ev.record(terms, "", task, {}, 0)
        event, grant = self._state.decide_lease(call, terms.limits, now_ns=(now := time.time_ns()))
        await self._journal.commit(replace(last, at_ns=now, event=event))
        return grant

    async def forfeit(self, _: core.Forfeit) -> None:
        for task, (_stamp, lease) in list(self._state.leases.items()):
            await self.lease(core.Lease(task, lease.held, 0, 0))

    async def follow(self, call: core.Follow) -> None:
        self._state.apply(call.record)

    async def _authorised(self, call: core.Reserve) -> Task:
        return await self._call(core.Check(call.task, ("call", call.tool)))

    def _fingerprint(self, call: core.Reserve, task: Task) -> str:
        # With the domain in it, an agent that has moved gets neither a rerun nor the old result.
        return self._digest(task.domain, call.tool, call.args, call.key)

    def _digest(self, *parts: object) -> str:
        return hmac.digest(self._digest_key, msgpack.encode(parts), "sha256")[:16].hex()
