"""The directory, and whom a writer waits for."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from hkos.abi import core
from hkos.abi.syscalls.coherence import CONFIRM, RECALL, MemLease
from hkos.abi.tasks import Capability, Task
from hkos.placement import MODES
from hkos.router import Router
from hkos_fastpath.gate.coherence import leasing
from hkos_fastpath.gate.coherence.directory import Directory, Lease
from hkos_fastpath.gate.coherence.holder import Holder
from hkos_fastpath.gate.table import Table

TASK = Task("t", "a", "d", "k", 0, 0, [Capability("c", "read", "*")], {})
HOUR_NS = 3600 * 10**9


def test_a_key_goes_through_the_four_states():
    directory = Directory()

    def grant(holder, until_ns):
        return directory.grant(Lease(holder, 0, "t", "d/k", until_ns), now_ns=0)

    def state(now_ns=0):
        return directory.state("d/k", now_ns=now_ns)

    assert state() == "invalid"
    assert (grant("one", 10), grant("one", 10), state()) == (True, True, "exclusive")
    assert (grant("two", 20), state()) == (True, "shared")
    for pattern in ("d/k", "d/*"):
        directory.modify(pattern), directory.modify(pattern), directory.settle(pattern)
        assert (state(), grant("three", 30)) == ("modified", False)
        assert len(directory.on(pattern, now_ns=0)) == 3
        directory.settle(pattern)
    assert [state(now_ns) for now_ns in (9, 10, 20)] == ["shared", "exclusive", "invalid"]
    assert directory.of_task("t") == directory.of_holder("two") == []


class Rig:
    """A lease lasts an hour, so a writer that waited for its end would never finish."""

    def __init__(self):
        self.router, self.sent, self.flushed = Router(MODES["macro"], "kernel"), [], True
        self.leasing = leasing.Leasing(self.router, Table(self.router, lambda _: None))
        self.holder = Holder(self.sent.append, lambda: self.flushed, polls=True)

    def lease(self, key="k", ticket=1, polls=True):
        session = SimpleNamespace(holder=self.holder)
        entered = SimpleNamespace(session=session, task=TASK, resource=key)
        return self.leasing.grant(entered, MemLease(key, None, ticket, polls))

    async def write(self, key="k"):
        writing = asyncio.create_task(self.leasing.change([key], lambda: asyncio.sleep(0)))
        for _ in range(10):
            await asyncio.sleep(0)
        return writing


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(leasing, "LEASE_NS", HOUR_NS)
    monkeypatch.setattr(leasing, "BRIEF_LEASE_NS", HOUR_NS)
    await (rig := Rig()).router.call(core.Push({TASK.id: TASK}))
    return rig


async def test_nobody_waits_for_a_client_that_polls(rig):
    rig.lease()
    assert (await rig.write()).done()
    assert [message.kind for message in rig.sent] == [RECALL]


@pytest.mark.parametrize(("polls", "flushed"), [(False, True), (True, False)])
async def test_every_writer_waits_for_any_other_to_confirm(rig, polls, flushed):
    rig.lease(polls=polls)
    rig.flushed, writers = flushed, []
    writers += [await rig.write(), await rig.write()]
    assert not any(each.done() for each in writers)
    assert not rig.lease()
    assert [message.kind for message in rig.sent] == [RECALL, CONFIRM, CONFIRM]
    rig.leasing.confirmed(rig.holder, msgpack.decode(rig.sent[1].body))
    await asyncio.wait_for(asyncio.gather(*writers), 30)
    assert rig.lease()


async def test_one_that_never_confirms_is_outlasted(rig, monkeypatch):
    monkeypatch.setattr(leasing, "BRIEF_LEASE_NS", 10**7)
    rig.lease(polls=False)
    await asyncio.wait_for(await rig.write(), 30)


async def test_an_idle_client_is_sent_only_so_many_recalls(rig):
    for ticket in range(1000):
        rig.lease(f"{ticket}", ticket)
    for ticket in range(1000):
        assert (await rig.write(f"{ticket}")).done()
    assert len(rig.sent) == leasing.MAX_UNREAD
    assert sorted(t for each in rig.sent for t in msgpack.decode(each.body)) == list(range(1000))


async def test_all_is_recalled_when_another_process_comes_or_goes(rig):
    rig.lease()
    for watcher in rig.router.watchers:
        watcher()
    assert [msgpack.decode(message.body) for message in rig.sent] == [[1]]
