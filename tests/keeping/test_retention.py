import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path

import pytest

import hkos
from hkos.abi.records import Refused
from hkos.home import Home
from hkos.steward import ageing, archive, orders, snapshotting
from hkos.steward.__main__ import tend
from hkos.supervisor import status
from hkos_policies.schema import Audit
from hkos_tcb.ledger import KEPT_VERSIONS
from hkos_userland.forensics.verification import verify
from tests.forensics.logs import Log
from tests.keeping.rig import CLERK, events, lines, readable, reconfigure, references, refused
from tests.kernel import eventually

ARCHIVED = f'{CLERK}\n[audit]\narchive = "cold"\n'
BULK = os.urandom(200_000).hex()


def work(key):
    """Leaves something of each kind that the state refers to, among much that it does not."""
    with hkos.connect(key=key, goal="old-goal") as task:
        task.mem_write("note", f"old-value {BULK}")
        for _ in range(KEPT_VERSIONS):
            task.mem_write("note", "live-history")
        task.mem_write("note", "live-value")
        task.irrev_commit("refund", {"amount": 5}, key="once")
        with pytest.raises(hkos.ApprovalPending):
            task.irrev_commit("pay", {"amount": 900, "account": "live-payee"})
        with pytest.raises(hkos.InDoubt):
            task.irrev_commit("refund", {"amount": 7, "account": "live-doubt", "then": "raise"})
        return task.id, task.checkpoint("live-state")


def test_the_state_outlives_its_records(boot, tmp_path):
    kernel, cold = boot(ARCHIVED, "micro"), tmp_path / "cold"
    first, point = work(key := kernel.key("clerk"))
    with hkos.connect(key=key) as live:
        prompt = [{"role": "user", "content": "live-message"}]
        live.llm_infer(prompt)
        kernel.cli("audit", "checkpoint")
        assert kernel.json("audit", "archive", "--older-than", "1h")["retired"] == 0
        retired = kernel.json("audit", "archive")["retired"]
        live.llm_infer(prompt)
    assert kernel.records("Inferred")[-1]["payloads"]["prompt"][0]["content"] == "live-message"
    assert [line["seq"] for line in lines(cold)] == list(range(1, retired + 1))
    assert lines(kernel.home)[0]["seq"] == retired + 1
    assert "old-" not in readable(kernel.home, references(cold))
    thinned = (kernel.home / f"payloads/{0:016}.sealed").stat()
    assert thinned.st_blocks * 512 < len(BULK) / 4 < thinned.st_size
    assert verify(Home(cold)).records == retired
    assert kernel.json("audit", "verify", "--payloads")["ok"]
    assert not (cold / "keys").exists()
    (cold / "keys").symlink_to(kernel.home / "keys")
    assert BULK in readable(cold, references(cold))

    kernel.crash()
    kernel.up()
    assert kernel.budget("agent clerk")["spent"] == 12
    assert "live-payee" in kernel.cli("approvals", "--json")
    assert "live-doubt" in kernel.cli("effects", "--json")
    with hkos.connect(key=key) as task:
        assert task.mem_read("note") == "live-value"
        assert task.memory.history("note")[-1].value == "live-history"
        assert task.irrev_commit("refund", {"amount": 5}, key="once") == {"paid": 5}
        assert task.restore(point) == "live-state"
    assert len(kernel.paid()) == 2

    kernel.cli("audit", "erase", first, "--yes")
    left = readable(cold, references(cold))
    assert not any(text in left for text in ("old-goal", "live-state", "live-payee"))


def test_the_steward_snapshots_indexes_and_retires_unasked(boot):
    kernel = boot(CLERK)
    with hkos.connect(key=kernel.key("clerk")) as task:
        task.mem_write("note", "kept")
    kernel.down()
    assert not (kernel.home / "run/steward.json").exists()
    filler = orders.fact(Refused("call", "x" * (snapshotting.REPLAY_BYTES // 5000), "Denied"))
    orders.inscribe(Home(kernel.home), [filler] * 5000)
    kernel.up()
    eventually(lambda: (kernel.home / "run/steward.json").exists())
    assert any(kernel.home.glob("snapshots/*.snapshot"))
    assert any(kernel.home.glob("index/*"))
    kernel.down()
    assert events(kernel.home, "Retired") == []
    reconfigure(kernel, f"{CLERK}\n[audit]\nretention = 0.001\n")
    kernel.up()
    eventually(lambda: (kernel.home / "run/steward.json").exists())
    assert kernel.json("status")["steward_trouble"] == ""
    assert not (kernel.home / f"audit/{0:016}.log").exists()
    with hkos.connect(key=kernel.key("clerk")) as task:
        assert task.mem_read("note") == "kept"


def test_a_payload_stays_whose_record_is_stalled_on_its_way(boot):
    kernel = boot(CLERK, "micro")
    home, pids = Home(kernel.home), kernel.pids()
    with hkos.connect(key=kernel.key("clerk")) as task, ThreadPoolExecutor() as pool:
        task.mem_write("note", "twice")
        task.mem_write("note", "between")
        os.kill(pids["audit"], signal.SIGSTOP)
        writing = pool.submit(task.mem_write, "note", "twice")
        time.sleep(0.2)  # For the ledger to ask for a seal, which will name the first copy.
        os.kill(pids["ledger"], signal.SIGSTOP)
        os.kill(pids["audit"], signal.SIGCONT)
        wait([retiring := pool.submit(tend, home, Audit(retention=1e-6))], timeout=2)
        os.kill(pids["ledger"], signal.SIGCONT)
        writing.result()
        assert retiring.result() == []
        assert not (home.audit / f"{0:016}.log").exists()
    assert verify(home, payloads=True).payloads


def test_a_hung_archive_is_given_up_on_and_keeps_no_lock(tmp_path, monkeypatch):
    (log := Log(tmp_path / "home")).add(Refused("call", "x", "Denied"))
    (cold := tmp_path / "cold/audit").mkdir(parents=True)
    os.mkfifo(cold / f"{0:016}.log")  # To open it is to hang.
    monkeypatch.setattr(archive, "FILE_S", 0.1)
    (trouble,) = tend(log.home, Audit(retention=1e-6, archive=str(cold.parent)))
    assert "gave no answer in 0.1 s" in trouble
    assert lines(log.home.root)[0]["seq"] == 1
    assert status.is_free(log.home, "steward")


class Crash(BaseException):
    pass


def test_a_crash_at_any_step_loses_nothing(boot, tmp_path, monkeypatch):
    kernel = boot(CLERK)
    work(kernel.key("clerk"))
    kernel.down()
    ageing.close_segments(Home(kernel.home), 0)
    kernel.up().down()
    whole, wanted = lines(kernel.home), references(kernel.home)

    for step in count():
        home, cold = Home(tmp_path / f"{step}/home"), tmp_path / f"{step}/cold"
        shutil.copytree(kernel.home, home.root, ignore=shutil.ignore_patterns("run"))
        cold.mkdir()
        audit, steps = Audit(retention=1e-6, archive=str(cold)), count()

        def failing(act, step=step, steps=steps):
            def attempt(*arguments, **options):
                if next(steps) >= step:
                    raise Crash
                return act(*arguments, **options)

            return attempt

        with monkeypatch.context() as patch:
            for owner, name in ((os, "fsync"), (Path, "unlink"), (Path, "replace")):
                patch.setattr(owner, name, failing(getattr(owner, name)))
            try:
                assert tend(home, audit) == []
                break
            except Crash:
                pass
        verify(home, payloads=True)
        assert tend(home, audit) == []
        verify(home, payloads=True)
        assert [*lines(cold), *lines(home.root)][: len(whole)] == whole
        left = readable(home.root, wanted)
        assert "old-" not in left
        assert all(f"live-{kind}" in left for kind in ("value", "payee", "doubt", "state"))
    assert step > 20


def test_nothing_goes_that_is_damaged_unsaved_or_unconfirmed(boot, tmp_path):
    kernel = boot(CLERK)
    kernel.key("clerk")
    kernel.down()
    segment = kernel.home / f"audit/{0:016}.log"
    assert "neither archive nor retention" in refused(kernel, "audit", "archive", status=2)
    ageing.close_segments(Home(kernel.home), 0)
    assert "gone for good" in refused(kernel, "audit", "archive", "--older-than", "0.001")

    reconfigure(kernel, ARCHIVED)
    (tmp_path / "cold/audit").mkdir(parents=True)
    (foreign := tmp_path / "cold/audit" / segment.name).write_text("another log")
    assert "is not this log's" in refused(kernel, "audit", "archive")
    assert foreign.read_text() == "another log"
    foreign.unlink()
    segment.write_bytes(segment.read_bytes().replace(b'"agent":"clerk"', b'"agent":"clerc"'))
    assert "is changed" in refused(kernel, "audit", "archive")
    assert segment.exists()
    (troubles, *_) = tend(Home(kernel.home), Audit(retention=1e-6))
    assert troubles.startswith("retention: record")


def test_snapshots_thin_out_with_age():
    kept = [7]
    for length in range(10, 10_001, 10):
        kept.append(length)
        kept = [each for each in kept if each not in snapshotting.surplus(kept, base=7)]
    assert kept[0] == 7
    assert kept[-2:] == [9_990, 10_000]
    assert 8 < len(kept) < 24
