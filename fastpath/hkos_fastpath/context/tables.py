"""Serves the page tables. Each change is in the ledger before it is answered, so a table in memory
is only a copy: one that is in doubt or long unused is dropped, and read again when it is needed."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from msgspec import msgpack
from msgspec.structs import replace

from hkos.abi.core import Scan, Value, Write
from hkos.abi.errors import OverBudget
from hkos.abi.policy import covers
from hkos_fastpath.calls import Put, Walk
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.journal import Journal
from hkos_fastpath.context.requests import Request
from hkos_fastpath.context.space import Space
from hkos_fastpath.memory.cache import Cache

KEPT_TABLES = 1024
_READS = (op.Find, op.Count, op.Measure, op.Dump)


@dataclass(slots=True)
class _Open:
    space: Space
    journal: Journal


class Tables:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._open: OrderedDict[str, _Open] = OrderedDict()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        cache.watchers.append(self._watch)

    async def serve(self, encoded: bytes) -> bytes:
        request = msgpack.decode(encoded, type=Request)
        if isinstance(asked := request.operation, op.Inherit):
            above = replace(request, task=asked.parent, window=asked.parent_window)
            async with self._lock(asked.parent):
                image = (await self._table(above)).space.readable_part(asked.readable)
            request = replace(request, operation=op.Load(image))
        async with self._lock(request.task):
            table = await self._table(request)
            outcome = table.space.apply(request.operation)
            if not isinstance(request.operation, _READS):
                await self._save(request, table)
        return msgpack.encode(outcome)

    def _lock(self, task: str) -> asyncio.Lock:
        return self._locks.setdefault(task, asyncio.Lock())

    async def _table(self, request: Request) -> _Open:
        table = self._open.pop(request.task, None) or await self._recover(request)
        self._open[request.task] = table
        if len(self._open) > KEPT_TABLES:
            self._open.popitem(last=False)
        return table

    async def _recover(self, request: Request) -> _Open:
        journal, entries = Journal(request.scratch, request.task), dict[str, Value]()
        scan = Scan(request.call, request.task, journal.prefix)
        while found := await self._cache.walk(Walk(scan)):
            entries |= found
            scan = replace(scan, after=max(found))
        image = journal.recover(entries.values())
        try:
            (space := Space(request.tuning, request.window)).load(image)
        except OverBudget:  # An operator has lowered the target below what is pinned.
            (space := Space(replace(request.tuning, target=None), request.window)).load(image)
        return _Open(space, journal)

    async def _save(self, request: Request, table: _Open) -> None:
        if due := table.journal.due(table.space):
            try:
                written = await self._cache.put(Put(Write(request.call, request.task, *due)))
            except BaseException:
                self._open.pop(request.task, None)
                raise
            table.journal.wrote(written.version)

    def _watch(self, pattern: str, value: Value | None) -> None:
        """The gate has a tree's scratch forgotten when the tree ends."""
        if value is None and pattern[0] == "~":
            for task in [
                t for t, each in self._open.items() if covers(pattern, each.journal.prefix)
            ]:
                del self._open[task]
