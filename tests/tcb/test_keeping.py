"""Snapshots, erasure and rotation, on a real state folder."""

import pytest
from msgspec import json

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.abi.policy import AgentRule, Policy
from hkos.home import Home
from hkos.supervisor.founding import found
from hkos_tcb import chain, disk, snapshots
from hkos_tcb.audit import Audit
from hkos_tcb.chain import Corrupt
from hkos_tcb.store import Store
from hkos_tcb.vault import Erased, Vault


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "SEGMENT_BYTES", 1)
    home = Home(tmp_path)
    for folder in (home.audit, home.payloads, home.keys, home.witness, home.snapshots):
        folder.mkdir()
    found(home)
    return home


@pytest.fixture
async def audit(home):
    return Audit(home, Store(home))


async def note(audit, *events):
    for event in events:
        await audit.append(core.Append(ev.Record(0, event), durable=True))
    await audit.sign()


def pins(*tools):
    return (ev.Pinned(tool, "digest") for tool in tools)


def start(home):
    """How many records the snapshot stood for, and the tools that are pinned in the end."""
    state = snapshots.load(store := Store(home))
    skipped = state.chain.length
    for record in store.records():
        state.apply(record)
    return skipped, "".join(state.admission.pinned)


async def test_a_start_needs_no_segment_that_a_snapshot_stands_for(home, audit):
    await note(audit, *pins("a", "b"))
    snapshots.take(home)
    await note(audit, *pins("c"))
    for segment in sorted(home.audit.iterdir())[:2]:
        segment.unlink()
    assert start(home) == (2, "abc")
    next(home.snapshots.iterdir()).unlink()
    with pytest.raises(Corrupt):
        start(home)


async def test_a_snapshot_with_a_byte_changed_is_passed_over_for_an_older_one(home, audit):
    await note(audit, *pins("a", "b"))
    snapshots.take(home, at_most=1)
    sound = (path := snapshots.take(home)).read_bytes()
    for at in range(0, len(sound), 7):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert start(home) == (1, "ab")


async def test_a_snapshot_goes_no_further_than_the_witness(home, audit):
    await note(audit, *pins("a"))
    earlier = (witness := Store(home).witness).read_bytes()
    await note(audit, *pins("b"))
    snapshots.take(home)
    witness.write_bytes(earlier)
    assert start(home) == (0, "ab")
    assert int(snapshots.take(home).stem) == 1


async def test_erasing_destroys_one_key_and_later_payloads_get_another(home, audit):
    async def seal(slot):
        slot, sealed = await audit.seal(core.Seal(slot, {"args": [b"plain"]}))
        return slot, sealed["args"][0]

    (slot, doomed), (_, other), (_, hosts) = [await seal(s) for s in (None, None, core.HOST_SLOT)]
    await note(audit, ev.Erased([slot, core.HOST_SLOT]))
    _, later = await seal(slot)
    await note(audit, ev.Attached())
    with pytest.raises(Invalid, match="erased"):
        await audit.unseal(core.Unseal(doomed))
    with pytest.raises(Erased):
        Vault(home).unseal(doomed)
    assert {Vault(home).unseal(kept) for kept in (other, hosts, later)} == {b"plain"}
    assert len(list(Store(home).records())) == 2


async def test_a_new_key_signs_and_the_old_one_vouches_for_it(home, audit):
    await note(audit, *pins("a"))
    snapshots.take(home)
    new, store = await audit.rotate(core.Rotate()), Store(home)
    old, listed = store.public_key.read_text().split()
    *_, last = store.records()
    assert listed == last.event.key == new
    endorsed = chain.Checkpoint(ev.FORMAT, 0, new, last.event.endorsement)
    chain.check_signature([old], endorsed, "key")
    chain.check_signature([new], store.checkpoint())
    with pytest.raises(Corrupt):
        chain.check_signature([old], store.checkpoint())
    assert start(home) == (1, "a")


async def test_retiring_closes_the_files_that_are_being_written(home, audit, monkeypatch):
    monkeypatch.setattr(disk, "SEGMENT_BYTES", 1 << 20)
    await audit.seal(core.Seal(None, {"args": [b"plain"]}))
    await note(audit, *pins("a"), ev.Retired(0), ev.Retired(0), *pins("b"))
    assert [len(list(folder.iterdir())) for folder in (home.audit, home.payloads)] == [3, 2]
    assert start(home) == (0, "ab")


async def test_the_log_never_holds_an_agents_environment(home, audit):
    confinement = {"env": {"TOKEN": "secret"}, "tool_code": ["secret"], "read": ["./agents"]}
    policy = Policy({"a": AgentRule("d", {}, {}, 1, confinement=confinement)})
    await note(audit, ev.Booted(1, "hybrid", policy), ev.Reloaded(policy))
    logged = json.encode(list(Store(home).records()))
    assert (logged.count(b"secret"), logged.count(b"./agents")) == (0, 2)
    assert policy.agents["a"].confinement["env"]


def test_a_reader_stops_at_a_line_that_is_still_being_written(tmp_path):
    (log := disk.Segments(tmp_path, ".log")).append(b"whole\nhal")
    lines = log.lines()
    assert [next(lines), next(lines)] == [b"whole\n", b"hal"]
    log.append(b"f\n")
    log.close()
    assert list(lines) == []
