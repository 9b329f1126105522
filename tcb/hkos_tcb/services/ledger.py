"""Serves the ledger. It checks every capability again, whatever the fast path did."""

import time
from contextlib import suppress

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal
from hkos.router import Router
from hkos_tcb.journal import Journal
from hkos_tcb.ledger import Entry, Ledger

SCAN_BYTES = 4 << 20


class Service:
    def __init__(self, router: Router, journal: Journal, state: Ledger) -> None:
        self._call, self._journal, self._state = router.call, journal, state
        journal.machines.append(self._state.apply)
        router.serve({core.Write: self.write, core.Rewind: self.rewind}, to=["context"])
        router.serve({core.Load: self.load, core.Mark: self.mark}, to=["context", "gate"])
        router.serve({core.Scan: self.scan}, to=["context"])
        router.serve({core.Heed: self.heed}, to=["capabilities"])

    async def write(self, call: core.Write) -> core.Value:
        task = await self._call(core.Check(call.task, ("write", call.key)))
        head = self._state.entries.get(key := call.key, Entry())
        slot = task.slot if key[0] == "~" else ev.slot_of(old) if (old := head.reference) else None
        terms, sealed = (key, call.if_version, call.expires_ns), ev.Sealed()
        event = self._state.decide_write(*terms, now_ns := time.time_ns())
        if call.json and not isinstance(event, Refusal):
            parts = {k: [v] for k, v in (("value", call.json), ("about", call.about)) if v}
            # Writes that race to fill a key share a slot, so erasing it reaches the losers' too.
            _, sealed = await self._call(core.Seal(slot, parts, f"{key} after {head.version}"))
            event = self._state.decide_write(*terms, now_ns := time.time_ns())
        if isinstance(event, Refusal):
            await self._journal.refuse(event, ("write", call.key), call.call, task)
        await self._journal.commit(ev.record(event, call.call, task, sealed, now_ns))
        return core.Value(None, event.version, task.labels, task.id, now_ns, call.expires_ns)

    async def load(self, call: core.Load) -> core.Value:
        task = await self._call(core.Check(call.task, ("read", call.key)))
        entry = self._state.get(call.key, now_ns := time.time_ns())
        if call.before is not None:
            entry = self._state.earlier(call.key, call.before, now_ns)
        # This follows the write in the log, so what is read is durable by the time it is seen.
        await self._journal.record(ev.Read(call.key, entry.version), call.call, task)
        return await self._open(entry, Invalid)

    async def scan(self, call: core.Scan) -> dict[str, core.Value]:
        """A key that is deleted or has expired comes with version 0."""
        task = await self._call(core.Check(call.task, ("read", f"{call.prefix}*")))
        keys, now_ns = self._state.keys(call.prefix, call.after), time.time_ns()
        entries, found, size = [self._state.get(key, now_ns) for key in keys], {}, 0
        await self._journal.record(ev.Read(f"{call.prefix}*", self._state.version), call.call, task)
        for key, entry in zip(keys, entries, strict=True):
            if size < SCAN_BYTES:
                found[key] = await self._open(entry, Invalid)
                size += len(found[key].json or "") + len(found[key].about or "")
        return found

    async def heed(self, call: core.Heed) -> None:
        self._state.apply(call.record)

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

    async def _open(self, entry: Entry, *absent_on: type[Invalid]) -> core.Value:
        """The vault says `Invalid` of what is erased, and before the ledger has heard of it."""
        parts = entry.reference, entry.about
        with suppress(*absent_on):
            json, about = [await self._call(core.Unseal(part)) if part else None for part in parts]
            stamp = entry.labels, entry.writer, entry.at_ns
            return core.Value(json, entry.version, *stamp, entry.expires_ns, about)
        return core.Value(None, 0, {})
