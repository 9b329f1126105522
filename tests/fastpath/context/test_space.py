"""A page table, its journal and extracts, with no kernel."""

import random
from contextlib import suppress

import pytest

from hkos.abi.core import Value
from hkos.abi.errors import Invalid, KernelError, OverBudget
from hkos.abi.syscalls.context import MAX_BYTES, MAX_PAGES
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.extracting import extract
from hkos_fastpath.context.journal import Journal
from hkos_fastpath.context.paging.slots import Slot
from hkos_fastpath.context.paging.tuning import Tuning
from hkos_fastpath.context.requests import Image, Mapping
from hkos_fastpath.context.space import Space


def placing(name, **fields):
    return op.Place(Mapping(name, f"~t/{name}", **fields), load=True)


def seen(space):
    pinned = [name for name, slot in space.pager.slots.items() if slot.pinned]
    return list(space.mappings.values()), list(space.pager.resident), sorted(pinned)


def any_operation(space, chance):
    if not space.mappings or chance.random() < 0.3:
        ring = chance.choices(range(4), [1, 5, 50, 20])[0]
        return placing(f"p{chance.randrange(20)}", tokens=chance.randrange(1, 200), ring=ring)
    names = chance.sample(list(space.mappings), min(2, len(space.mappings)))
    return chance.choice(
        [
            op.Use(names),
            op.Pin(names, chance.choice([0, 0, 2, None])),
            op.Evict(names, drop=chance.random() < 0.3),
            op.Prefetch(names, 1, revoke=chance.random() < 0.5, new_phase=False),
            op.Fit(chance.randrange(900)),
            op.Step(),
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_table_is_recovered_after_any_operation_and_a_refusal_changes_nothing(seed):
    chance, space, journal = random.Random(seed), Space(Tuning(), 1000), Journal("~t/", "t")
    ledger, writes = {}, 0
    for version in range(1, 400):
        before, applied = seen(space), False
        with suppress(KernelError):
            applied = space.apply(any_operation(space, chance))
        assert applied or seen(space) == before
        if due := journal.due(space):
            ledger[due[0]], writes = Value(due[1], version, {}), writes + 1
            journal.wrote(version)
        recovered, reread = Space(Tuning(), 1000), Journal("~t/", "t")
        recovered.load(reread.recover(ledger[key] for key in sorted(ledger)))
        assert seen(recovered) == seen(space)
        if chance.random() < 0.1:
            space, journal = recovered, reread
    assert len(ledger) < writes


def test_a_hit_writes_nothing():
    space, journal = Space(Tuning(), 1000), Journal("~t/", "t")
    space.apply(placing("a", tokens=1))
    assert journal.due(space)
    space.apply(op.Use(["a"]))
    assert not journal.due(space)


def test_pages_and_bytes_have_limits():
    space, names = Space(Tuning(), 1000), [str(n) for n in range(MAX_PAGES)]
    space.load(Image([Mapping(n, "~t/k") for n in names], [Slot(n, 0) for n in names]))
    with pytest.raises(Invalid, match=f"{MAX_PAGES} pages"):
        space.apply(placing("one more"))
    space.apply(placing("0", size_bytes=MAX_BYTES))
    with pytest.raises(Invalid, match="64 MB"):
        space.apply(placing("1", size_bytes=1))


def test_pages_that_cannot_all_be_made_whole_stay_compacted():
    space = Space(Tuning(), 100)
    for name in "ab":
        space.apply(placing(name, tokens=10, brief=16))
    before = seen(space)
    with pytest.raises(OverBudget):
        space.apply(op.Use(["a", "b"], amended=[Mapping(n, f"~t/{n}", tokens=60) for n in "ab"]))
    assert seen(space) == before


@pytest.mark.parametrize("text", ["word " * 999, "x" * 5000, "语" * 5000, '"\0' * 999, "a\n" * 999])
def test_an_extract_is_never_empty_or_too_long(text):
    assert 0 < len(extract(text, 16).encode()) <= 48


def test_an_extract_keeps_its_focus_and_the_order():
    text = "Rain fell on Bergen. " + "All is well. " * 50 + "Quaint zebras juggle. The key is 7."
    assert extract(text, 16, focus="key rain") == "Rain fell on Bergen. … The key is 7."
