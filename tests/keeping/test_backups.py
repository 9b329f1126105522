import io
import shutil
import stat
import tarfile
import threading
from pathlib import Path

import pytest

import hkos
from hkos.home import Home
from hkos.steward import restoration
from tests.keeping.rig import CLERK, events, lines, readable, references, refused

WITNESSED = f'{CLERK}\n[audit]\nwitness_folders = ["far"]\narchive = "cold"\n'


def test_a_restore_is_open_about_all_that_came_after(boot, tmp_path):
    kernel, file = boot(WITNESSED), tmp_path / "backup"
    key, doomed = kernel.key("clerk"), kernel.key("clerk")
    with hkos.connect(key=key, goal="secret-early") as early:
        early.mem_write("note", "kept")
    kernel.cli("audit", "archive")
    late = hkos.connect(key=key, goal="secret-late")
    assert "holds the keys" in kernel.cli("audit", "backup", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "exists" in refused(kernel, "audit", "backup", file)
    assert "lost with it" in refused(kernel, "audit", "backup", kernel.home / "backup")

    late.irrev_commit("refund", {"amount": 5}, key="after")
    late.close()
    kernel.cli("key", "revoke", doomed[5:19])
    kernel.cli("audit", "erase", early.id, "--yes")
    kernel.cli("audit", "rotate")
    assert "hkos down" in refused(kernel, "audit", "restore", file, "--yes")
    kernel.down()
    before = lines(kernel.home)
    told = refused(kernel, "audit", "restore", file)
    for fact in (f"saw {before[-1]['seq']} records", early.id, doomed[5:19], "rotate", "--yes"):
        assert fact in told
    assert lines(kernel.home) == before

    done = kernel.json("audit", "restore", file, "--yes")
    assert lines(aside := Path(done["replaced"])) == before
    assert events(kernel.home, "Recovered")[0]["lacks"] == before[-1]["seq"] - done["records"]
    assert len(list(tmp_path.glob("far/before-restore-*/history/*"))) == 1
    assert events(kernel.home, "Erased")[0]["tasks"] == [early.id]
    kernel.up()
    assert kernel.json("audit", "verify", "--payloads")["ok"]
    assert "RESTORED" in kernel.cli("status")
    with pytest.raises(hkos.Denied):
        hkos.connect(key=doomed)
    with hkos.connect(key=key) as task:
        assert task.mem_read("note") == "kept"
        with pytest.raises(hkos.ApprovalPending, match="backup"):
            task.irrev_commit("refund", {"amount": 5}, key="after")
        kernel.cli("audit", "reconcile")
        assert not kernel.json("status")["restored"]
        task.irrev_commit("refund", {"amount": 6}, key="new")
    assert len(kernel.paid()) == 2

    assert "secret-late" in readable(aside, references(aside))
    kernel.cli("audit", "erase", late.id, "--yes")
    assert "secret" not in readable(aside, references(aside))


def test_a_backup_under_load_restores_whole_or_not_at_all(boot, tmp_path, monkeypatch):
    kernel, file, done = boot(CLERK), tmp_path / "backup", threading.Event()
    key = kernel.key("clerk")

    def write():
        with hkos.connect(key=key) as task:
            while not done.wait(0.001):
                task.mem_write(f"k{len(written)}", len(written))
                written.append(len(written))

    written = []
    (writer := threading.Thread(target=write)).start()
    kernel.cli("audit", "snapshot")
    acknowledged = written[-1]
    kernel.cli("audit", "backup", file)
    done.set()
    writer.join()
    kernel.down()
    shutil.rmtree(kernel.home)

    good = file.read_bytes()
    faulty = {
        "damaged": good[:-5] + bytes([good[-5] ^ 1]) + good[-4:],
        "no backup": good[: len(good) // 2],
        "is changed": _repacked(
            good, lambda name, data: (name, data.replace(b'"Wrote"', b'"Wrota"'))
        ),
        "it holds": _repacked(good, lambda name, data: (name.replace("keys/", "../"), data)),
    }
    for fault, content in faulty.items():
        (bad := tmp_path / "bad").write_bytes(content)
        assert fault in refused(kernel, "audit", "restore", bad, "--yes")
        assert [path.name for path in kernel.home.iterdir()] == ["run"]

    def cut_off(path, target, rename=Path.rename):
        if path.name == "payloads":
            raise KeyboardInterrupt
        rename(path, target)

    with monkeypatch.context() as patch, file.open("rb") as source:
        patch.setattr(Path, "rename", cut_off)
        with (
            pytest.raises(KeyboardInterrupt),
            restoration.prepared(Home(kernel.home), source, []) as plan,
        ):
            plan.carry_out()
    assert "restore again" in refused(kernel, "up")

    assert "damaged" not in kernel.cli("audit", "restore", file, "--yes")
    kernel.up()
    with hkos.connect(key=key) as task:
        assert task.mem_read(f"k{acknowledged}") == acknowledged


def _repacked(backup, change):
    packed = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(backup)) as old,
        tarfile.open(fileobj=packed, mode="w:gz") as new,
    ):
        for member in old:
            member.name, data = change(member.name, old.extractfile(member).read())
            new.addfile(member, io.BytesIO(data))
    return packed.getvalue()
