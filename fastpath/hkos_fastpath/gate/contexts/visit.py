"""One call's dealings with one context: its table, and the content that the table points to.

Content is read from the ledger at every use, with the task's own rights. That is all it takes for a
changed key to be noticed, for an erased one to vanish, and for provenance to see each page under
its label.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from msgspec import json, msgpack
from msgspec.structs import replace

from hkos.abi import core, pages
from hkos.abi.chat import Message
from hkos.abi.errors import Denied, Invalid
from hkos.abi.pages import About, Page
from hkos.abi.syscalls.context import Address
from hkos.abi.tasks import UNTRUSTED, Task
from hkos.router import Router
from hkos_fastpath.context import rendering
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.consulting import Consult
from hkos_fastpath.context.extracting import extract
from hkos_fastpath.context.paging.slots import Outdated
from hkos_fastpath.context.paging.tuning import Tuning
from hkos_fastpath.context.requests import Mapping, Outcome
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.memory.calls import MAX_HITS, Search

if TYPE_CHECKING:
    from hkos_fastpath.gate.gate import Gate

DEFAULT_WINDOW = 32_000
"""For a task that has no context budget."""
PAGES, SUMMARIES = "ctx/pages/", "ctx/summaries/"


@dataclass(frozen=True, slots=True)
class Loaded:
    mapping: Mapping
    entry: core.Value
    summary: str = ""
    changed: bool = False
    """Whether this reading found its source changed."""

    @property
    def value(self) -> Any:
        return json.decode(self.entry.json or b"null")

    @property
    def messages(self) -> list[Message]:
        return rendering.shown(self.mapping, self.value, self.summary)

    @property
    def page(self) -> Page:
        mapping = self.mapping
        page = pages.page(mapping.name, self.entry, mapping.tokens)
        # A restored page is a copy, under all the labels of the task that copied it.
        labels = [each for each in page.labels if each != UNTRUSTED] + [UNTRUSTED] * mapping.tainted
        return replace(page, ring=mapping.ring, labels=labels, summary=self.summary or page.summary)

    def but(self, **changes: Any) -> "Loaded":
        """With these changes to its mapping, and measured anew."""
        mapping = replace(self.mapping, **changes)
        summary = self.summary if mapping.brief else ""
        tokens = rendering.tokens_of(rendering.shown(mapping, self.value, summary))
        sizes = {"tokens": tokens, "size_bytes": len(self.entry.json or b"")}
        mapping = replace(mapping, version=self.entry.version, **sizes)
        return Loaded(mapping, self.entry, summary, self.changed)


@dataclass(slots=True)
class Visit:
    gate: "Gate"
    router: Router
    tuning: Tuning
    entered: Entered
    lost: list[str] = field(default_factory=list)
    """The pages whose sources it found gone."""
    sources: dict[str, str] = field(default_factory=dict)
    """The key of each page that it has read."""
    note: str = ""
    _written: "count[int]" = field(default_factory=count)

    @property
    def task(self) -> Task:
        return self.entered.task

    @property
    def tainted(self) -> bool:
        return UNTRUSTED in self.gate.table.get(self.task.id).labels

    async def ask(self, operation: op.AnyOperation) -> Outcome:
        task = self.task
        terms = self.entered.id, task.id, task.scratch, window_of(task), self.tuning
        request = Consult(msgpack.encode(op.Request(*terms, operation)))
        return msgpack.decode(await self.router.call(request), type=Outcome)

    async def refuse(self, why: str) -> Denied:
        await self.ask(op.Count())
        return Denied(why)

    async def find(self, address: Address) -> list[Mapping]:
        if address.query is None:
            return (await self.ask(op.Find(address.names))).mappings
        if address.names:
            raise Invalid("an address is either names or a query; leave one out")
        mappings, task = (await self.ask(op.Find(["*"]))).mappings, self.task
        by_key: dict[str, list[Mapping]] = {}
        for mapping in mappings:
            by_key.setdefault(mapping.key, []).append(mapping)
        folder = task.scratch + PAGES
        readable = [f"{folder}*", *readable_by(task)]
        terms = self.entered.id, task.id, task.domain, address.query, MAX_HITS
        # One prefix for all its own pages is quicker, but those of other forks may crowd them out.
        wide = {folder if key.startswith(folder) else key for key in by_key}
        for within in (wide, by_key):
            found = await self.router.call(Search(*terms, [*within], readable, alike=True))
            best = [each for hit in found.hits for each in by_key.get(hit.key, ())]
            if len(best) >= address.k or len(found.hits) < MAX_HITS:
                break
        self.note = found.note
        return best[: address.k]

    async def one(self, name: str) -> Loaded:
        mappings = await self.find(Address([name]))
        if [mapping.name for mapping in mappings] != [name]:
            raise Invalid(f"this call takes one page, and {name!r} is a range")
        if not (loaded := await self.read(mappings)):
            raise Invalid(f"the key of the page {name!r} is gone, and so is the page")
        return loaded[0]

    async def read(self, mappings: list[Mapping]) -> list[Loaded]:
        """As they are now. The table hears of those that have changed or gone."""
        return [loaded for mapping in mappings if (loaded := await self._read(mapping))]

    async def may_read(self, key: str) -> bool:
        try:
            await self.gate.table.check(self.task, ("read", key))
        except Denied:
            return False
        return True

    async def entry(self, key: str, *, tainted: bool = False) -> core.Value:
        if tainted:
            await self.distrust(key)
        entry = await self.gate.remembering.read(self.entered, key)
        if entry.about:
            self.gate.recalling.show(self.entered, key, entry)  # So provenance sees its summary.
        return entry

    async def distrust(self, *keys: str) -> None:
        """From now on these vouch for no target, even if they were read as trusted before."""
        await self.gate.lifecycle.taint(self.entered, [UNTRUSTED])
        if seen := self.gate.tracing.of(self.task):
            for key in keys:
                seen.distrust(key)

    def new_key(self, folder: str = PAGES) -> str:
        return f"{self.task.scratch}{folder}{self.entered.id}-{next(self._written):05}"

    async def write(self, key: str, value: bytes, about: About | None = None) -> int:
        said = json.encode(about) if about and about != About() else None
        write = core.Write(self.entered.id, self.task.id, key, value, about=said)
        return (await self.gate.remembering.write(write)).version

    async def _read(self, mapping: Mapping) -> Loaded | None:
        allowed = mapping.own or await self.may_read(mapping.key)
        entry = await self.entry(mapping.key, tainted=mapping.tainted) if allowed else None
        if not (entry and entry.json):
            await self.ask(op.Lose(mapping.name))
            self.lost.append(mapping.name)
            return None
        self.sources[mapping.name] = mapping.key
        if entry.version == mapping.version:
            return Loaded(mapping, entry, await self._summary(mapping, entry))
        # A task's own page is written again only to label it. A summary stays with its version.
        ring = 3 if UNTRUSTED in entry.labels else mapping.ring
        mapping = replace(mapping, ring=ring, summary=mapping.summary if mapping.own else "")
        loaded = Loaded(mapping, entry, await self._summary(mapping, entry), not mapping.own).but()
        rival = entry.writer != self.task.id and entry.writer in self.gate.table.tasks
        why: Outdated = "conflict" if rival else "stale"
        await self.ask(op.Amend(loaded.mapping, why if loaded.changed else None))
        return loaded

    async def _summary(self, mapping: Mapping, entry: core.Value) -> str:
        if mapping.summary:
            kept = await self.entry(mapping.summary, tainted=mapping.tainted)
            return json.decode(kept.json or b'""', type=str)
        if not mapping.brief:
            return ""
        text = rendering.text_of(mapping, json.decode(entry.json or b"null"))
        return await asyncio.to_thread(extract, text, mapping.brief, mapping.focus)


def window_of(task: Task) -> int:
    return DEFAULT_WINDOW if task.context_tokens is None else task.context_tokens


def readable_by(task: Task) -> list[str]:
    return [held.resource for held in task.capabilities if held.right == "read"]
