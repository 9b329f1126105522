"""The calls of `task.memory`.

A scan or a search only nominates keys. Each page that an agent gets has been read by itself, and so
is checked, recorded and labelled like any other read. No other key is ever named to it.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice

from msgspec import Raw, Struct, json

from hkos.abi import core, pages
from hkos.abi.errors import Denied
from hkos.abi.pages import About, Kind, Page
from hkos.abi.records import Listed
from hkos.abi.syscalls import NAMES, memory
from hkos.abi.tasks import UNTRUSTED
from hkos.router import Router
from hkos_fastpath.calls import Get, Walk
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.remembering import Remembering
from hkos_fastpath.gate.table import Table
from hkos_fastpath.gate.tracing import Tracing
from hkos_fastpath.inference.backend import estimate_tokens
from hkos_fastpath.memory.calls import VECTOR, Embed, Filters, Search
from hkos_fastpath.notes import Notes

ANSWER_BYTES = 8 << 20
"""An answer takes no further page once it holds this much."""
READS_AT_ONCE = 16
"""Their records share a sync."""
CUT_SHORT = f"the results stop at {ANSWER_BYTES >> 20} MB"

Entries = list[tuple[str, core.Value]]


class Listing(Struct, frozen=True):
    """What the log keeps of an answer. It holds no copy of a page, which erasing would miss."""

    pages: list[tuple[str, int]]
    """Keys and versions. Each has a `Read` of its own."""
    vectors: bool
    note: str


@dataclass
class Recalling:
    router: Router
    table: Table
    notes: Notes
    tracing: Tracing
    remembering: Remembering

    async def mem_put(self, entered: Entered, call: memory.MemPut) -> bytes:
        once = call.kind == "episodic" and call.if_version is None
        if_version = 0 if once else call.if_version
        return await self._store(entered, entered.resource, call, call.kind, if_version)

    async def mem_append(self, entered: Entered, call: memory.MemAppend) -> bytes:
        key = f"{entered.resource}{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{entered.id[2:]}"
        return await self._store(entered, key, call, "episodic", 0)

    async def mem_delete(self, entered: Entered, call: memory.MemDelete) -> bytes:
        write = core.Write(entered.id, entered.task.id, entered.resource, None, call.if_version)
        return json.encode(page(write.key, await self.remembering.write(write)))

    async def mem_get(self, entered: Entered, _: memory.MemGet) -> bytes:
        entry = await self.remembering.read(entered, entered.resource)
        return json.encode(self.show(entered, entered.resource, entry) if entry.json else None)

    async def mem_history(self, entered: Entered, call: memory.MemHistory) -> bytes:
        key, found = entered.resource, Entries()
        before = 2**63 - 1 if call.before is None else call.before
        while len(found) < call.limit and _size(found) < ANSWER_BYTES:
            entry = await self.remembering.read(entered, key, before)
            if not (before := entry.version):
                break
            found.append((key, entry))
        return self._answer(entered, call, found)

    async def mem_list(self, entered: Entered, call: memory.MemList) -> bytes:
        task, found, after = entered.task, Entries(), call.after
        patterns = namespaces.readable(task, namespaces.within(task, call.prefix, call.domain))
        while not found:  # All that were nominated may have changed since.
            scans = [await self._scan(entered, call, each, after) for each in patterns]
            if not (named := sorted(chain(*scans), key=namespaces.said)[: call.limit]):
                break
            read = await self._read(entered, named)
            found = [(key, entry) for key, entry in read if _passes(entry, call)]
            after = namespaces.said(named[-1])
        return self._answer(entered, call, found)

    async def mem_search(self, entered: Entered, call: memory.MemSearch) -> bytes:
        task = entered.task
        within = namespaces.within(task, call.prefix, call.domain)
        namespaces.readable(task, within)
        granted = [held.resource for held in task.capabilities if held.right == "read"]
        kinds = [call.kind] if call.kind else []
        filters = Filters(kinds, call.tags, call.since_ns, call.until_ns, call.trusted_only)
        terms = call.query, call.k, within, granted, filters
        result = await self.router.call(Search(entered.id, task.id, task.domain, *terms))
        read = await self._read(entered, [hit.key for hit in result.hits])
        cut = len(read) < len(result.hits) and _size(read) >= ANSWER_BYTES
        note = "; ".join(filter(None, [result.note, CUT_SHORT * cut]))
        found = [(key, entry) for key, entry in read if _passes(entry, call)]
        return self._answer(entered, call, found, result.vectors, note)

    def show(self, entered: Entered, key: str, entry: core.Value, *, named: bool = False) -> Page:
        """Of an entry that has been read. It is `named` if its key is news to the task.

        Its writer chose more words than the value's, and a target may come from any of them.
        """
        shown = page(key, entry)
        words = pages.about(entry).words + [shown.key, *shown.key.split("/")] * named
        if words and (seen := self.tracing.of(entered.task)):
            seen.add_memory(key, json.encode(words), entry.labels, entered.id)
        return shown

    async def _store(
        self, entered: Entered, key: str, call: memory.Store, kind: Kind | None, version: int | None
    ) -> bytes:
        task = entered.task
        vector = await self.router.call(Embed(task.domain, call.value, call.summary))
        about = described(call, kind, {VECTOR: Raw(vector)} if vector else {})
        ttl_s = call.ttl or (memory.WORKING_S if kind == "working" else 0)
        expires_ns = time.time_ns() + int(ttl_s * 1e9) if ttl_s else 0
        write = core.Write(entered.id, task.id, key, call.value, version, about, expires_ns)
        done = await self.remembering.write(write)
        stamp = done.version, done.labels, done.writer, done.at_ns, expires_ns
        return json.encode(page(key, core.Value(call.value, *stamp, about)))

    async def _scan(
        self, entered: Entered, call: memory.MemList, pattern: str, after: str
    ) -> list[str]:
        """The first keys after `after` that pass the filters."""
        task, keys = entered.task.id, list[str]()
        if not pattern.endswith("*"):
            # Not by `read`, or one that fails the filters would still label the task.
            entry, _ = await self.router.call(Get(core.Load(entered.id, task, pattern)))
            return [pattern] if _passes(entry, call) and namespaces.said(pattern) > after else []
        cursor = pattern[:-1].removesuffix(namespaces.said(pattern[:-1])) + after if after else ""
        while len(keys) < call.limit and (
            batch := await self.router.call(Walk(core.Scan(entered.id, task, pattern[:-1], cursor)))
        ):
            keys += [key for key, entry in batch.items() if _passes(entry, call)]
            cursor = max(batch)
        return keys

    async def _read(self, entered: Entered, keys: Iterable[str]) -> Entries:
        async def read(key: str) -> Entries:
            try:
                await self.table.check(entered.task, ("read", key))
                return [(key, await self.remembering.read(entered, key))]
            except Denied:  # Revoked meanwhile. The refusal would name the key.
                await self.table.check(entered.task, None)
                return []

        found, size, keys = Entries(), 0, iter(keys)
        while size < ANSWER_BYTES and (batch := [*islice(keys, READS_AT_ONCE)]):
            for entries in await asyncio.gather(*map(read, batch)):
                if size < ANSWER_BYTES:
                    found, size = found + entries, size + _size(entries)
        return found

    def _answer(
        self,
        entered: Entered,
        call: memory.Browse | memory.MemHistory,
        found: Entries,
        vectors: bool = False,
        note: str = "",
    ) -> bytes:
        listing = Listing([(key, entry.version) for key, entry in found], vectors, note)
        parts = {"asked": [json.encode(call)], "listing": [json.encode(listing)]}
        self.notes.add(Listed(NAMES[type(call)]), entered.id, entered.task, **parts)
        named = isinstance(call, memory.Browse)
        shown = [self.show(entered, *each, named=named) for each in found]
        return json.encode(memory.Results(shown, vectors, note))


def page(key: str, entry: core.Value) -> Page:
    """`key` is the ledger's."""
    return pages.page(namespaces.said(key), entry, estimate_tokens(len(entry.json or b"")))


def described(call: memory.Store, kind: Kind | None, kernel: dict[str, Raw]) -> bytes:
    about = About(kind, call.tags, None, call.provenance, call.confidence, call.summary, kernel)
    return json.encode(about)


def _passes(entry: core.Value, call: memory.Browse) -> bool:
    about = pages.about(entry)
    return (
        entry.json is not None
        and call.kind in (None, about.kind)
        and set(call.tags) <= set(about.tags)
        and (call.since_ns is None or call.since_ns <= entry.at_ns)
        and (call.until_ns is None or entry.at_ns < call.until_ns)
        and not (call.trusted_only and UNTRUSTED in entry.labels)
    )


def _size(found: Entries) -> int:
    return sum(len(entry.json or b"") + len(entry.about or b"") for _, entry in found)
