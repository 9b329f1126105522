"""A context saved in its agent's memory, where it outlives the task.

The key `contexts/ID` has the table, and `contexts/ID/N` the task's own pages, a few to each. All
of it lies in `About.kernel`, which no agent can write, so no ring or label can be forged. A page
mapped from a key is saved as that key's name: neither its value nor its summary is copied.
"""

import asyncio
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from msgspec import Raw, Struct, ValidationError, json
from msgspec.structs import replace

from hkos.abi import pages
from hkos.abi.errors import Invalid
from hkos.abi.pages import About
from hkos.abi.syscalls import context as abi
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.requests import Image, Mapping
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.contexts.visit import SUMMARIES, Visit

T = TypeVar("T")

PART_BYTES, AT_ONCE = 4 << 20, 128
KEPT_AS = "context"


class _Copy(Struct, frozen=True):
    """Stored, as is `_Head`, so fields are never renamed."""

    name: str
    value: Raw
    about: About
    summary: str


class _Head(Struct, frozen=True, tag=True):
    image: Image
    parts: int


async def ctx_snapshot(visit: Visit, _: abi.CtxSnapshot) -> str:
    name = f"contexts/{visit.entered.id}"
    key = namespaces.exact(visit.task.domain, visit.task.agent, name)
    await visit.gate.table.check(visit.task, ("write", key))
    own = [mapping for mapping in await visit.find(abi.Address(["*"])) if mapping.own]
    parts, size = list[list[_Copy]](), PART_BYTES
    for loaded in await visit.read(own):
        if size >= PART_BYTES:
            parts, size = [*parts, []], 0
        value, about = loaded.entry.json or b"null", pages.about(loaded.entry)
        parts[-1].append(_Copy(loaded.mapping.name, Raw(value), about, loaded.summary))
        size += len(value) + len(loaded.entry.about or b"") + len(loaded.summary)
    image = (await visit.ask(op.Dump())).image
    for n, part in enumerate(parts):
        await visit.write(f"{key}/{n}", json.encode({"pages": len(part)}), _holding(part))
    head = _holding(_Head(image, len(parts)))
    await visit.write(key, json.encode({"pages": len(image.mappings)}), head)
    return name


async def ctx_restore(visit: Visit, call: abi.CtxRestore) -> list[str]:
    head = await _held(visit, call.snapshot, _Head)
    copies: dict[str, _Copy] = {}
    for n in range(head.parts):
        copies |= {c.name: c for c in await _held(visit, f"{call.snapshot}/{n}", list[_Copy])}
    saved = head.image.mappings
    barred = [each.name for each in saved if not (each.own or await visit.may_read(each.key))]
    kept = (_bring(visit, each, copies) for each in saved if each.name not in barred)
    mappings: list[Mapping] = []
    while batch := list(islice(kept, AT_ONCE)):  # Writes that come together share a flush.
        mappings += await asyncio.gather(*batch)
    await visit.ask(op.Load(replace(head.image, mappings=mappings)))
    return barred


async def _bring(visit: Visit, mapping: Mapping, copies: dict[str, _Copy]) -> Mapping:
    """Into this task's scratch, unless it is there still."""
    if mapping.own and not mapping.key.startswith(visit.task.scratch):
        copy, key, summary = copies[mapping.name], visit.new_key(), ""
        version = await visit.write(key, bytes(copy.value), copy.about)
        if mapping.summary:
            await visit.write(summary := visit.new_key(SUMMARIES), json.encode(copy.summary))
        return replace(mapping, key=key, version=version, summary=summary)
    if not mapping.summary.startswith(visit.task.scratch):
        return replace(mapping, summary="")  # An extract stands in for what a model wrote.
    return mapping


def _holding(content: object) -> About:
    return About(kernel={KEPT_AS: Raw(json.encode(content))})


async def _held(visit: Visit, name: str, kind: type[T]) -> T:
    """The task takes the labels that the snapshot's own task had."""
    key = namespaces.exact(visit.task.domain, visit.task.agent, name)
    await visit.gate.table.check(visit.task, ("read", key))
    with suppress(KeyError, ValidationError):
        return json.decode(pages.about(await visit.entry(key)).kernel[KEPT_AS], type=kind)
    raise Invalid(f"the key {name!r} holds no snapshot, or no longer; pass what ctx.snapshot gave")
