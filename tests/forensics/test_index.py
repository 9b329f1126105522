"""Whatever has befallen the index, it answers as a plain scan would."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos_tcb import snapshots
from hkos_tcb.chain import Corrupt
from hkos_userland.forensics.index import catch_up, chunk, search, shelf
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.selection import Selection
from tests.forensics.logs import Log

SELECTIONS = [
    Selection(),
    Selection(first=16, last=33),
    Selection(last=0),
    Selection(since_ns=20, until_ns=41),
    Selection(tasks=("t1", "t3")),
    Selection(tasks=()),
    Selection(calls=("c5",)),
    Selection(agent="a0", domain="d1", first=7),
    Selection(tool="x", verdict="refused"),
    Selection(key="y", kinds=("Read",)),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(search, "CHUNK_RECORDS", 16)


def grow(log, count, seed=0):
    choose = random.Random(seed).choice
    for start in range(len(log.records), len(log.records) + count, 10):
        records = []
        for n in range(start, start + 10):
            name = choose("xy")
            event = choose([ev.Read(name, 0), ev.Invoked(name), ev.Refused("call", name, "Denied")])
            who = (
                f"c{choose(range(9))}",
                f"t{choose('0123')}",
                f"a{choose('01')}",
                f"d{choose('01')}",
            )
            records.append(ev.Record(n + choose(range(5)), event, *who))
        log.add(*records)
    return log


@pytest.fixture
def log(tmp_path):
    made = grow(Log(tmp_path / "home"), 70)
    assert catch_up(made.home) == 70
    made.index = made.home.index / shelf.FILE
    return made


@pytest.fixture
def scanned(monkeypatch):
    lines, add = [], chunk.Draft.add
    monkeypatch.setattr(chunk.Draft, "add", lambda *args: (lines.append(args[1]), add(*args)))
    return lines


def agrees(log, retired=0, reader=None):
    reader, kept = reader or Reader(log.home), list(enumerate(log.records, 1))[retired:]
    for selection in SELECTIONS:
        assert list(reader.records(selection)) == [each for each in kept if selection.admits(*each)]


def test_only_the_tail_is_scanned(log, scanned):
    agrees(log)
    assert len(scanned) == 70 % 16


def test_one_reader_follows_a_growing_log_even_within_a_query(log):
    agrees(log, reader=(reader := Reader(log.home)))
    seen = []
    for seq, _ in reader.records():
        seen.append(seq)
        if seq in (3, 69):
            agrees(grow(log, 20), reader=reader)
    assert seen == list(range(1, len(seen) + 1))
    assert len(seen) >= 70


def test_a_reader_that_may_not_write_scans_beyond_the_index(log, scanned, monkeypatch):
    before = log.index.read_bytes()
    monkeypatch.setattr("os.geteuid", lambda: 61000)
    agrees(grow(log, 40))
    assert (len(scanned), log.index.read_bytes()) == (110 - 64, before)


def test_a_locked_index_is_done_without_and_left_alone(log, monkeypatch):
    monkeypatch.setattr(shelf, "PATIENCE_S", 0)
    with closing(sqlite3.connect(log.index)) as other:
        other.execute("BEGIN EXCLUSIVE")
        agrees(log)
        assert log.index.exists()


def test_no_damage_to_the_file_changes_an_answer(log):
    data, chance = log.index.read_bytes(), random.Random(0)
    used = [at for at, byte in enumerate(data) if byte]
    for at in [*range(0, 120, 3), *chance.sample(used, 120)]:
        log.index.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        agrees(log)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM parts WHERE name = 'tasks'",
        "DELETE FROM parts WHERE start = 16",
        "UPDATE parts SET data = substr(data, 9) WHERE name = 'calls'",
        "UPDATE parts SET start = 1000 - start; UPDATE parts SET start = start - 952",
        "DROP TABLE parts; CREATE TABLE parts (other)",
        b"no database" * 1000,
        b"",
    ],
    ids=["column", "chunk", "entry", "moved", "schema", "garbage", "empty"],
)
def test_a_damaged_index_is_repaired(log, damage, scanned):
    if isinstance(damage, bytes):
        log.index.write_bytes(damage)
    else:
        with closing(sqlite3.connect(log.index)) as database:
            database.executescript(damage)
    agrees(log)
    scanned.clear()
    agrees(log)
    assert len(scanned) == 70 % 16


def test_another_logs_index_is_not_believed(log, tmp_path):
    other = grow(Log(tmp_path / "other"), 70, seed=1)
    shutil.copytree(log.home.index, other.home.index)
    agrees(other)


def test_it_forgets_what_a_restored_backup_lacks(log, tmp_path):
    shutil.copytree(log.home.root, tmp_path / "backup")
    catch_up(grow(log, 40, seed=1).home)
    restored = Log(tmp_path / "backup")
    for more in (0, 40):
        shutil.copy(log.index, restored.home.index)
        agrees(grow(restored, more, seed=2))


def test_retired_records_leave_the_answers_and_the_index(log):
    log.retire()
    agrees(grow(log, 30), retired=70)
    with closing(sqlite3.connect(log.index)) as database:
        assert database.execute("SELECT min(start) FROM parts").fetchall() == [(70,)]
    with pytest.raises(Invalid, match="retired"):
        Reader(log.home).state(69)


def test_a_changed_record_is_never_served(log):
    path = log.segments()[2]
    path.write_bytes(path.read_bytes().replace(b'"call":"c', b'"call":"d', 1))
    for _ in ("indexed", "scanned"):
        seen = []
        with pytest.raises(Corrupt, match="record 21 "):
            seen.extend(seq for seq, _ in Reader(log.home).records())
        assert seen == list(range(1, 21))
        log.index.unlink()


def test_an_indexed_log_must_still_satisfy_its_witness(log, tmp_path):
    other = Log(tmp_path / "other")
    shutil.copy(log.store.signing_key, other.store.signing_key)
    shutil.copy(grow(other, 20, seed=1).store.witness, log.store.witness)
    with pytest.raises(Corrupt, match="record 20 is not the one"):
        catch_up(log.home)


def test_state_is_the_same_from_any_snapshot(log):
    for version in range(1, 6):
        sealed = log.vault.seal(0, {"value": [b"%d" % version]})
        log.add(ev.Record(99, ev.Wrote("key", version), sealed=sealed))
    for at in (None, 72, 74):
        if at:
            snapshots.take(log.home, at)
        reader = Reader(log.home)
        assert [reader.state(n).ledger.get("key").version for n in range(70, 76)] == [*range(6)]
