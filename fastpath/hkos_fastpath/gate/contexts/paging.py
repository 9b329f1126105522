"""The calls that make pages, move them in and out, and set their rings."""

from msgspec import json
from msgspec.structs import replace

from hkos.abi import pages
from hkos.abi.core import Value
from hkos.abi.errors import Invalid
from hkos.abi.pages import About, Page
from hkos.abi.syscalls import context as abi
from hkos.abi.tasks import UNTRUSTED
from hkos_fastpath.context import addresses, rendering
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.requests import Mapping
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.contexts.visit import Loaded, Visit


async def ctx_map(visit: Visit, call: abi.CtxMap) -> Page:
    addresses.check_name(call.name)
    about = About(provenance=call.provenance, confidence=call.confidence, summary=call.summary)
    if call.key is None and call.value is not None and not call.domain:
        key, entry = await _store(visit, call, call.value, about)
    elif call.key is not None and call.value is None and not call.turns and about == About():
        key, entry = await _look_up(visit, call, call.key)
    else:
        raise Invalid(
            "map either content or a key; only a key has a domain, and it has its own provenance,"
            " confidence and summary"
        )
    tainted = call.ring == 3 or UNTRUSTED in entry.labels
    tainted = tainted or (call.key is not None and await _is_distrusted(visit, key))
    if tainted and call.ring not in (None, 3):
        raise await visit.refuse(_unfit(call.name, call.ring))
    ring = 3 if tainted else 2 if call.ring is None else call.ring
    mapping = Mapping(call.name, key, ring=ring, importance=call.importance, turns=call.turns)
    loaded = Loaded(mapping, entry).but()
    await visit.ask(op.Place(loaded.mapping, call.load))
    visit.sources[call.name] = key
    return loaded.page


async def _store(visit: Visit, call: abi.CtxMap, value: bytes, about: About) -> tuple[str, Value]:
    key, turns = visit.new_key(), rendering.check_turns(json.decode(value)) if call.turns else []
    foreign = any(map(rendering.is_foreign, turns))
    if (foreign or visit.tainted) and call.ring not in (None, 3):
        raise await visit.refuse(_unfit(call.name, call.ring))
    if call.ring == 3 and (seen := visit.gate.tracing.of(visit.task)):
        seen.add_memory(key, value, [UNTRUSTED], visit.entered.id)  # Ahead of any trusted field.
    if foreign:  # A tool's own rule applies too: the fields that it trusts, and its other labels.
        exchange = [json.encode(turn) for turn in turns if turn["role"] != "user"]
        await visit.gate.judging.see_prompt(visit.entered, exchange)
    if foreign or call.ring == 3:
        await visit.distrust()
    await visit.write(key, value, about)
    return key, await visit.entry(key)


async def _look_up(visit: Visit, call: abi.CtxMap, said: str) -> tuple[str, Value]:
    if call.ring == 0:
        raise await visit.refuse(
            "a key can be overwritten, so it cannot be in ring 0; read it, and map its value"
        )
    key = namespaces.exact(visit.task.domain, visit.task.agent, said, call.domain)
    await visit.gate.table.check(visit.task, ("read", key))
    if not (entry := await visit.entry(key, tainted=call.ring == 3)).json:
        raise Invalid(f"the key {said!r} holds nothing; write it first")
    return key, entry


async def _is_distrusted(visit: Visit, key: str) -> bool:
    """Mapping a key again must not wash it."""
    return any(each.key == key and each.tainted for each in await visit.find(abi.Address(["*"])))


def _unfit(name: str, ring: int | None) -> str:
    return (
        f"the page {name!r} is untrusted, so it cannot be in ring {ring}; leave it in ring 3 and"
        " pin it, or map it before the task meets anything untrusted"
    )


async def ctx_fault(visit: Visit, call: abi.CtxFault) -> abi.Faulted:
    found = await visit.find(call.address)
    if call.address.query is not None and not found:
        await visit.ask(op.Count("semantic"))
        return abi.Faulted([], {call.address.query: "semantic"}, [], visit.note)
    if sum(mapping.size_bytes for mapping in found) > abi.MAX_FAULT_BYTES:
        raise Invalid(f"one fault may give {abi.MAX_FAULT_BYTES >> 20} MB of pages; ask for fewer")
    loaded = await visit.read(found)
    whole = {
        each.mapping.name: each.but(brief=0, focus="", summary="")
        for each in loaded
        if call.whole and each.mapping.brief
    }
    names = [each.mapping.name for each in loaded]
    used = await visit.ask(op.Use(names, call.missed, [each.mapping for each in whole.values()]))
    gone: dict[str, abi.Fault] = dict.fromkeys(visit.lost, "stale")
    shown = [whole.get(each.mapping.name, each).page for each in loaded]
    return abi.Faulted(shown, used.faults | gone, used.names, visit.note)


async def ctx_pin(visit: Visit, call: abi.CtxPin) -> list[str]:
    return (await visit.ask(op.Pin(await _names(visit, call.address), call.steps))).names


async def ctx_evict(visit: Visit, call: abi.CtxEvict) -> list[str]:
    return (await visit.ask(op.Evict(await _names(visit, call.address), call.drop))).names


async def ctx_prefetch(visit: Visit, call: abi.CtxPrefetch) -> list[str]:
    names = await _names(visit, call.address)
    return (await visit.ask(op.Prefetch(names, call.confidence, call.revoke, call.new_phase))).names


async def ctx_protect(visit: Visit, call: abi.CtxProtect) -> Page:
    loaded = await visit.one(call.name)
    if call.ring == (old := loaded.mapping).ring:
        return loaded.page
    if 0 in (old.ring, call.ring):
        raise await visit.refuse(
            "a page is mapped into ring 0, and never enters or leaves it later"
        )
    if old.tainted:
        raise await visit.refuse(_unfit(call.name, call.ring))
    if call.ring == 3:
        await visit.distrust(old.key, *filter(None, [old.summary]))
        if old.own:  # Written again, it has the label for every fork that shares it.
            await visit.write(old.key, loaded.entry.json or b"", pages.about(loaded.entry))
            loaded = Loaded(old, await visit.entry(old.key), loaded.summary)
    # Its label adds a word to it, which must not make the label fail to fit.
    loaded = loaded.but(ring=call.ring)
    mapping = replace(loaded.mapping, tokens=old.tokens)
    await visit.ask(op.Amend(mapping))
    return Loaded(mapping, loaded.entry, loaded.summary).page


async def ctx_stats(visit: Visit, call: abi.CtxStats) -> abi.Stats | None:
    return (await visit.ask(op.Measure(call.last_steps))).stats


async def _names(visit: Visit, address: abi.Address) -> list[str]:
    return [mapping.name for mapping in await visit.find(address)]
