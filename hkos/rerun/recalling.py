"""The calls of `task.memory`, answered from the tape."""

from typing import cast

from msgspec import json
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.core import Payloads, Value
from hkos.abi.pages import Kind
from hkos.abi.syscalls import memory
from hkos.rerun.player import Player
from hkos.rerun.steps import Call
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.recalling import Listing, described, page


class Recalling:
    def __init__(self, player: Player) -> None:
        self._play = player.whole

    async def mem_put(self, entered: Entered, call: memory.MemPut) -> bytes:
        return await self._store(entered, entered.resource, call, call.kind)

    async def mem_append(self, entered: Entered, call: memory.MemAppend) -> bytes:
        return await self._store(entered, "", call, "episodic")  # The tape has its key.

    async def mem_delete(self, entered: Entered, _: memory.MemDelete) -> bytes:
        return await self._write(entered, Call("write", entered.resource, {"value": []}))

    async def mem_get(self, entered: Entered, _: memory.MemGet) -> bytes:
        step = await self._play(entered.task.id, Call("read", entered.resource, {"asked": []}))
        found = "value" in step.payloads
        return json.encode(page(entered.resource, _entry(step.payloads)) if found else None)

    async def mem_history(self, entered: Entered, call: memory.MemHistory | memory.Browse) -> bytes:
        step = await self._play(entered.task.id, Call.of("read", asked=[json.encode(call)]))
        listing = json.decode(step.payload("listing"), type=Listing)
        pages = [page(key, _entry(step.reads[key, version])) for key, version in listing.pages]
        return json.encode(memory.Results(pages, listing.vectors, listing.note))

    mem_list = mem_search = mem_history

    async def _store(
        self, entered: Entered, key: str, call: memory.Store, kind: Kind | None
    ) -> bytes:
        came = Call.of("write", key, value=[call.value])
        return await self._write(entered, came, call.value, described(call, kind, {}))

    async def _write(
        self, entered: Entered, came: Call, value: bytes | None = None, about: bytes | None = None
    ) -> bytes:
        record = (await self._play(entered.task.id, came)).record
        wrote = cast(ev.Wrote, record.event)
        stamp = record.labels, record.task, record.at_ns, wrote.expires_ns
        return json.encode(page(wrote.key, Value(value, wrote.version, *stamp, about)))


def _entry(read: Payloads) -> Value:
    value, about = (read[part][0] if part in read else None for part in ("value", "about"))
    return replace(json.decode(read["entry"][0], type=Value), json=value, about=about)
