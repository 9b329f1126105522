import asyncio

from hkos.abi import core
from hkos.abi import records as ev
from hkos.home import Home
from hkos.supervisor.founding import found
from hkos_tcb import disk
from hkos_tcb.audit import Audit
from hkos_tcb.store import Store


async def test_concurrent_records_share_their_syncs_and_follow_their_payloads(
    tmp_path, monkeypatch
):
    home = Home(tmp_path)
    for folder in (home.audit, home.payloads, home.keys, home.witness):
        folder.mkdir()
    found(home)
    audit, synced, append = Audit(home, Store(home)), [], disk.Segments.append

    def watched(stream, data):
        append(stream, data)
        synced.append(stream._suffix)

    async def commit(n):
        _, sealed = await audit.seal(core.Seal(None, {"args": [b"%d" % n]}))
        await audit.append(core.Append(ev.Record(n, ev.Dispatched(), sealed=sealed), durable=True))
        assert ".log" in synced

    monkeypatch.setattr(disk.Segments, "append", watched)
    await asyncio.gather(*map(commit, range(200)))
    assert synced == [".keys", ".sealed", ".log"]
    assert [record.at_ns for record in Store(home).records()] == list(range(200))
