"""The gate's one way to memory, and the plain calls on it and on checkpoints."""

import asyncio
from collections.abc import Awaitable

from msgspec import DecodeError, json

from hkos.abi import arguments, core, syscalls
from hkos.abi.errors import Invalid
from hkos.abi.records import Read
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.coherence.leasing import Leasing
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.table import Table
from hkos_fastpath.gate.tracing import Tracing
from hkos_fastpath.notes import Notes


class Remembering:
    def __init__(
        self, router: Router, table: Table, notes: Notes, lifecycle: Lifecycle, tracing: Tracing
    ) -> None:
        self._tracing, self.leasing = tracing, Leasing(router, table)
        table.on_stale.append(self._forget)
        self._call, self._notes, self._lifecycle = router.call, notes, lifecycle

    async def read(
        self, entered: Entered, key: str, before: int | None = None, **payloads: list[bytes]
    ) -> core.Value:
        """Recorded, and the task takes its labels. The caller has checked the right to `key`."""
        load = core.Load(entered.id, entered.task.id, key, before)
        if key.startswith((f"{entered.task.domain}/", "~")):
            value, cached = await self._call(calls.Get(load))
        else:
            value, cached = await self._call(load), False
        if cached or payloads:  # The core records what it serves, but without these.
            self._notes.add(Read(key, value.version), entered.id, entered.task, **payloads)
        await self._see(entered, key, value)
        return value

    async def write(self, write: core.Write) -> core.Value:
        """Once this returns, no cache has the old value."""
        # The ledger goes on if the caller leaves, and until it is done nobody may cache the key.
        return await asyncio.shield(self._write(write))

    async def mem_read(self, entered: Entered, _: syscalls.MemRead) -> syscalls.Stored:
        value = await self.read(entered, entered.resource)
        return syscalls.Stored(value.json, value.version, list(value.labels))

    async def mem_write(self, entered: Entered, call: syscalls.MemWrite) -> int:
        terms = entered.resource, call.value, call.if_version
        return (await self._write(core.Write(entered.id, entered.task.id, *terms))).version

    async def checkpoint(self, entered: Entered, call: syscalls.Checkpoint) -> str:
        await self._notes.flush()
        await self._call(core.Mark(entered.id, entered.task.id, _checked(call.state)))
        return entered.id

    async def restore(self, entered: Entered, call: syscalls.Restore) -> bytes | None:
        task = entered.task
        rewind = core.Rewind(entered.id, task.id, call.checkpoint)
        own = namespaces.own(task.domain, task.agent)
        state = await self.leasing.change(
            [f"{own}*"], lambda: self._call(calls.PutBack(rewind, own))
        )
        await self._see(entered, "a checkpoint", state)
        return state.json

    def _write(self, write: core.Write) -> Awaitable[core.Value]:
        if write.json is not None:
            _checked(write.json)
        return self.leasing.change([write.key], lambda: self._call(calls.Put(write)))

    async def _forget(self, keys: list[str]) -> None:
        await self.leasing.change(keys, lambda: self._call(calls.Forget(keys)))

    async def _see(self, entered: Entered, name: str, value: core.Value) -> None:
        if value.json and (seen := self._tracing.of(entered.task)):
            seen.add_memory(name, value.json, value.labels, entered.id)
        if value.labels:
            await self._lifecycle.taint(entered, value.labels)


def _checked(value: bytes) -> bytes:
    try:
        arguments.check_depth(json.decode(value))
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"a value must be JSON: {error}") from None
    return value
