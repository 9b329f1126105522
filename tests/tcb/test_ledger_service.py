"""The ledger's service, with a real vault whose answers can be held back, as in micro mode."""

import asyncio
from types import SimpleNamespace

import pytest

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Conflict
from hkos.abi.tasks import Task
from hkos.home import Home
from hkos.supervisor.founding import found
from hkos_tcb.audit import Audit
from hkos_tcb.journal import Journal
from hkos_tcb.ledger import Ledger
from hkos_tcb.services import ledger
from hkos_tcb.store import Store

TASK = Task("t", "a", "d", "", 0, 1, [], {}, [])


class Core:
    def __init__(self, home):
        self.audit, self.state, self.sealed = Audit(home, Store(home)), Ledger(), []
        self.answering = asyncio.Event()
        self.answering.set()
        router = SimpleNamespace(call=self.call, serve=lambda *_, to: None)
        self.ledger = ledger.Service(router, Journal(router), self.state)

    async def call(self, call):
        if isinstance(call, core.Check):
            return TASK
        answer = await getattr(self.audit, type(call).__name__.lower())(call)
        if isinstance(call, core.Seal):
            self.sealed.append(answer[0])
            await self.answering.wait()
        return answer

    def write(self, key, *terms):
        return self.ledger.write(core.Write("c", "t", key, b"1", *terms))

    async def destroy(self, key):
        """The ledger has yet to hear of it."""
        fact = ev.Record(0, ev.Erased([ev.slot_of(self.state.get(key).reference)], [], [key]))
        await self.audit.append(core.Append(fact, True))
        return core.Heed(fact)

    async def versions(self):
        found = await self.ledger.scan(core.Scan("c", "t", "d/", ""))
        return {key: value.version for key, value in found.items()}


@pytest.fixture
async def tcb(tmp_path):
    home = Home(tmp_path)
    for folder in (home.audit, home.payloads, home.keys, home.witness):
        folder.mkdir()
    found(home)
    return Core(home)


async def test_a_key_is_absent_as_soon_as_its_slot_is_destroyed(tcb):
    for key in ("d/k", "d/other"):
        await tcb.write(key)
    await tcb.destroy("d/k")
    assert await tcb.ledger.load(core.Load("c", "t", "d/k")) == core.Value(None, 0, {})
    assert await tcb.versions() == {"d/k": 0, "d/other": 2}


async def test_a_write_that_was_sealed_before_an_erasure_goes_with_it(tcb):
    await tcb.write("d/k")
    tcb.answering.clear()
    writing = asyncio.create_task(tcb.write("d/k"))
    await asyncio.sleep(0)
    await tcb.ledger.heed(await tcb.destroy("d/k"))
    tcb.answering.set()
    await writing
    assert await tcb.versions() == {}
    await tcb.write("d/k", 0)
    assert await tcb.versions() == {"d/k": 3}


async def test_no_refused_value_lies_where_erasing_its_key_would_miss_it(tcb):
    with pytest.raises(Conflict):
        await tcb.write("d/k", 7)
    assert tcb.sealed == []
    tcb.answering.clear()
    racing = asyncio.gather(tcb.write("d/k", 0), tcb.write("d/k", 0), return_exceptions=True)
    await asyncio.sleep(0)
    tcb.answering.set()
    assert [type(each) for each in await racing] == [core.Value, Conflict]
    assert tcb.sealed == [ev.slot_of(tcb.state.get("d/k").reference)] * 2


async def test_a_scan_counts_what_is_said_about_each_value(tcb):
    for key in "abc":
        await tcb.write(f"d/{key}", None, bytes(ledger.SCAN_BYTES // 2))
    assert list(await tcb.versions()) == ["d/a", "d/b"]
