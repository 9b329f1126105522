"""Serves the ledger. It checks every capability again, whatever the fast path did."""

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.router import Router
from hkos_tcb.journal import Journal
from hkos_tcb.ledger import Entry, Ledger


class Service:
    def __init__(self, router: Router, journal: Journal, state: Ledger) -> None:
        self._call, self._journal, self._state = router.call, journal, state
        journal.machines.append(self._state.apply)
        router.serve({core.Write: self.write, core.Rewind: self.rewind}, to=["context"])
        router.serve({core.Load: self.load, core.Mark: self.mark}, to=["context", "gate"])

    async def write(self, call: core.Write) -> core.Value:
        task = await self._call(core.Check(call.task, ("write", call.key)))
        earlier = self._state.get(call.key).reference
        slot = ev.slot_of(earlier) if earlier else None
        _, sealed = await self._journal.seal(slot, value=call.json)
        if isinstance(event := self._state.decide_write(call.key, call.if_version), Refusal):
            await self._journal.refuse(event, ("write", call.key), call.call, task)
        await self._journal.record(event, call.call, task, sealed)
        return core.Value(None, event.version, task.labels)

    async def load(self, call: core.Load) -> core.Value:
        task = await self._call(core.Check(call.task, ("read", call.key)))
        entry = self._state.get(call.key)
        # This follows the write in the log, so what is read is durable by the time it is seen.
        await self._journal.record(ev.Read(call.key, entry.version), call.call, task)
        return await self._open(entry)

    async def mark(self, call: core.Mark) -> None:
        task = await self._call(core.Check(call.task))
        _, sealed = await self._journal.seal(task.slot, state=call.json)
        await self._journal.record(ev.Checkpointed(), call.call, task, sealed)

    async def rewind(self, call: core.Rewind) -> core.Value:
        task = await self._call(core.Check(call.task))
        if point := self._state.checkpoints.get(call.checkpoint or ""):
            await self._open(point.state)  # One that was erased must change nothing.
        if isinstance(event := self._state.decide_restore(task, call.checkpoint), Refusal):
            await self._journal.refuse(event, ("restore", call.checkpoint or ""), call.call, task)
        await self._journal.record(event, call.call, task)
        return await self._open(self._state.checkpoints[event.checkpoint].state)

    async def _open(self, entry: Entry) -> core.Value:
        json = await self._call(core.Unseal(entry.reference)) if entry.reference else None
        return core.Value(json, entry.version, entry.labels)
