"""Each case is put to the project's verifier and to an outsider's, which must agree."""

import shutil
import tracemalloc
from itertools import permutations

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from hkos.abi import records as ev
from hkos_tcb.chain import Corrupt
from hkos_tcb.vault import SLOT_BYTES
from hkos_userland.forensics.verification import verify
from tests.forensics import outsider
from tests.forensics.logs import Log


def small(root, word="a"):
    log = Log(root)
    log.add(ev.Read(word, 0))
    log.add(ev.Read(word, 1), ev.Read(word, 2))
    log.add(ev.Read(word, 3))
    return log


@pytest.fixture
def log(tmp_path):
    return small(tmp_path / "home")


def verdict(log, key=None):
    """The numbers of the first and last records, or else the fault."""
    (given := log.home.root / "given.key").write_text(key or log.first_key)
    try:
        theirs = outsider.verify(log.home.root, [given.read_text()])
    except outsider.Wrong:
        theirs = None
    try:
        found = verify(log.home, key=given)
    except Corrupt as error:
        fault = str(error)
    else:
        assert theirs == (found.first, found.records)
        return theirs
    assert theirs is None
    return fault


def test_a_whole_log_verifies(log):
    assert verdict(log) == (1, 4)


def test_every_flipped_byte_is_detected_and_its_record_named(log):
    before = 0
    for path in log.segments():
        data = path.read_bytes()
        for at in range(len(data)):
            for mask in (1, 0xFF):
                path.write_bytes(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
                record = before + data[:at].count(b"\n") + 1
                assert f"record {record} " in verdict(log)
        path.write_bytes(data)
        before += data.count(b"\n")


def test_every_truncation_of_the_log_and_of_each_segment_is_detected(log):
    for path in reversed(log.segments()):
        for size in reversed(range(len(data := path.read_bytes()))):
            path.write_bytes(data[:size])
            assert "record " in verdict(log)
        path.write_bytes(data)
    for path in reversed(log.segments()):
        for size in reversed(range(len(data := path.read_bytes()))):
            path.write_bytes(data[:size])
            assert "was cut" in verdict(log)
        path.unlink()
    assert "was cut" in verdict(log)


def test_every_reordering_of_records_and_of_segments_is_detected(log):
    paths = log.segments()
    files = [path.read_bytes() for path in paths]
    orders = list(permutations(b"".join(files).splitlines(keepends=True)))[1:]
    for contents in [*((a, b + c, d) for a, b, c, d in orders), *list(permutations(files))[1:]]:
        for path, data in zip(paths, contents, strict=True):
            path.write_bytes(data)
        assert "out of place" in verdict(log)


def test_every_splice_of_another_logs_segments_is_detected(log, tmp_path):
    paths = log.segments()
    both = [[p.read_bytes() for p in each.segments()] for each in (log, small(tmp_path / "b", "b"))]
    for choice in range(1, 8):
        for n, path in enumerate(paths):
            path.write_bytes(both[choice >> n & 1][n])
        assert "record " in verdict(log)


def test_a_segment_that_is_missing_repeated_or_misnamed_is_detected(log, tmp_path):
    for path in log.segments():
        path.rename(aside := tmp_path / "aside")
        assert "missing" in verdict(log)
        aside.rename(beside := path.with_stem(f"{int(path.stem) + 1:016}"))
        assert isinstance(verdict(log), str)
        shutil.copy(beside, path)
        assert "out of place" in verdict(log)
        beside.unlink()
    assert verdict(log) == (1, 4)


def test_a_torn_write_after_the_checkpoint_is_no_fault(log):
    path = log.add(ev.Stopped(), signed=False)
    assert verify(log.home).unsigned == 1
    for size in reversed(range(len(data := path.read_bytes()))):
        path.write_bytes(data[:size])
        assert verdict(log) == (1, 4)


def test_an_older_key_is_followed_only_through_endorsements(log):
    log.rotate()
    second = log.store.public_key.read_text().split()[1]
    log.rotate()
    assert verdict(log) == verdict(log, second) == (1, 6)
    log.rotate(endorser=Ed25519PrivateKey.generate())
    assert "not signed by this log's key" in verdict(log)


def test_a_key_that_was_rotated_out_signs_nothing_new(log):
    shutil.copy(log.store.witness, early := log.home.root / "early.json")
    stolen = log.store.signing_key.read_bytes()
    rotation = log.rotate()
    assert verify(log.home, early).unsigned == 1
    log.store.signing_key.write_bytes(stolen)
    later = log.add(ev.Stopped())
    assert "rotated out" in verdict(log)
    assert verify(log.home, any_key=True).records == 6

    # It cannot name another heir. That is also how a rotation that was cut off is made good.
    heir = log.rotate()
    assert "not signed by this log's key" in verdict(log)
    assert verify(log.home).records == 7

    for path in (rotation, later, heir):
        path.unlink()
    shutil.copy(early, log.store.witness)
    with pytest.raises(Corrupt, match="rotated out"):
        verify(log.home)


def test_a_log_may_begin_at_a_snapshot_only_if_a_signed_record_retires_the_rest(log):
    snapshot = log.behead()
    assert "no record retires them" in verdict(log)
    log.add(ev.Retired(3))
    log.add(ev.Retired(4), signed=False)
    assert "no record retires them" in verdict(log)
    log.add(ev.Stopped())
    assert verdict(log) == (5, 8)
    snapshot.write_bytes(snapshot.read_bytes().replace(b'"unclean":true', b'"unclean":false'))
    assert "is not what was signed" in verdict(log)
    snapshot.unlink()
    assert "is in no snapshot" in verdict(log)


def test_another_keys_snapshot_stands_for_nothing(log, tmp_path):
    log.retire()
    shutil.copy(small(tmp_path / "twin").retire(), log.home.snapshots)
    assert "snapshot was not signed" in verdict(log)


def test_an_archive_is_checked_with_the_log(log, tmp_path):
    shutil.copy(log.store.witness, old := tmp_path / "old.json")
    log.add(ev.Stopped())
    log.retire(archive := tmp_path / "archive")
    with pytest.raises(Corrupt, match="add --archive"):
        verify(log.home, old)
    found = verify(log.home, old, archive=archive)
    assert (found.first, found.archived, found.records, found.unsigned) == (1, 5, 7, 3)
    for path in (archive / "audit").iterdir():
        data = path.read_bytes()
        path.write_bytes(data.replace(b"at_ns", b"at_nt"))
        with pytest.raises(Corrupt, match="is changed"):
            verify(log.home, archive=archive)
        path.unlink()
        with pytest.raises(Corrupt, match=r"missing|lacks"):
            verify(log.home, archive=archive)
        path.write_bytes(data)


def test_every_witness_must_agree(log, tmp_path):
    far, twin = log.store.checkpoint(), small(tmp_path / "twin")
    log.add(ev.Stopped())
    assert verify(log.home, others={"far": far}).witnesses == {str(log.store.witness): 5, "far": 4}
    with pytest.raises(Corrupt, match="far: the checkpoint was not signed"):
        verify(log.home, others={"far": twin.store.checkpoint()})
    with pytest.raises(Corrupt, match="record 4 is not the one that far signed"):
        verify(log.home, others={"far": small(tmp_path / "other", "b").store.checkpoint()})
    with pytest.raises(Corrupt, match="was cut"):
        verify(twin.home, others={"far": log.store.checkpoint()})


def test_a_destroyed_key_needs_a_record_that_erases_it(log):
    slots = [log.vault.slot_for("") for _ in range(2)]
    for slot in slots:
        log.add(ev.Record(1, ev.Invoked("a"), sealed=log.vault.seal(slot, {"args": [b"1"]})))
    log.vault.keys.wipe(slots[1] * SLOT_BYTES, SLOT_BYTES)
    log.add(ev.Erased([slots[1] + 1]))
    with pytest.raises(Corrupt, match=r"record 6: .* no record erases it"):
        verify(log.home, payloads=True)
    log.add(ev.Erased(slots[1:]))
    found = verify(log.home, payloads=True)
    assert (found.payloads, found.erased) == (1, 1)


def test_memory_does_not_grow_with_the_log(log):
    size = log.add(*[ev.Read("key", 0)] * 20_000).stat().st_size
    tracemalloc.start()
    verify(log.home)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 20
