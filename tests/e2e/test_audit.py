import shutil
import stat

import pytest

import hkos
from tests.forensics import outsider


@pytest.fixture
def kernel(boot):
    """A kernel that has done some work, and stopped."""
    kernel = boot('[agents.one]\ntools = ["refund"]\nrisk_budget = 10\n')
    with hkos.connect(kernel.key("one"), goal="be \x1b[2Jgood \u202e") as task:
        task.llm_infer("hello")
        task.mem_write("note", "private")
        task.irrev_commit("refund", {"amount": 3})
    kernel.down()
    (kernel.log,) = (kernel.home / "audit").iterdir()
    kernel.lines = kernel.log.read_bytes().splitlines(keepends=True)
    return kernel


def test_tampering_fails_verification_by_record_and_stops_the_kernel_starting(kernel):
    lines = kernel.lines
    assert kernel.json("audit", "verify")["records"] == len(lines)
    for tampered, named in (
        ([*lines[:4], lines[4].replace(b"at_ns", b"at_nt"), *lines[5:]], 5),
        (lines[:6] + lines[7:], 7),
        (lines[:-2], len(lines) - 1),
        ([], 1),
    ):
        kernel.log.write_bytes(b"".join(tampered))
        for command in (("audit", "verify"), ("up", "--detach")):
            done = kernel.run(*command)
            assert done.returncode == 1
            assert f"record {named} " in done.stderr
        assert kernel.log.read_bytes() == b"".join(tampered)


def test_a_torn_write_verifies_and_is_cut_off_at_the_next_start(kernel):
    kernel.log.write_bytes(b"".join(kernel.lines) + kernel.lines[-1][:50])
    assert kernel.json("audit", "verify")["torn_bytes"] == 50
    kernel.up()
    assert kernel.records("Booted")[-1]["event"]["torn_bytes"] == 50
    assert kernel.json("audit", "verify")["torn_bytes"] == 0


def test_a_checkpoint_kept_elsewhere_shows_a_rollback_of_the_whole_folder(kernel, tmp_path):
    shutil.copytree(kernel.home, tmp_path / "old", ignore=shutil.ignore_patterns("run"))
    kernel.up().key("one")
    (tmp_path / "kept.json").write_text(kernel.cli("audit", "checkpoint"))
    kernel.down()
    assert kernel.json("audit", "verify", "--checkpoint", "kept.json")["witness"] == "kept.json"
    shutil.copytree(tmp_path / "old", kernel.home, dirs_exist_ok=True)
    assert kernel.run("audit", "verify").returncode == 0
    assert "was cut" in kernel.run("audit", "verify", "--checkpoint", "kept.json").stderr


def test_removing_the_witness_hides_nothing(kernel):
    (kernel.home / "witness" / "checkpoint.json").unlink()
    for command in (("audit", "verify"), ("up", "--detach")):
        done = kernel.run(*command)
        assert (done.returncode, "witness" in done.stderr) == (1, True)


def test_a_mistyped_archive_is_not_taken_for_an_empty_one(kernel):
    done = kernel.run("audit", "verify", "--archive", "nowhere")
    assert (done.returncode, "is no archive" in done.stderr) == (2, True)


def test_a_changed_payload_is_named(kernel):
    (sealed,) = (kernel.home / "payloads").iterdir()
    data = sealed.read_bytes()
    sealed.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "payload" in kernel.run("audit", "verify", "--payloads").stderr


def test_an_outsider_can_verify_from_the_format_page_alone(kernel):
    keys = (kernel.home / "witness" / "public.key").read_text().split()
    assert outsider.verify(kernel.home, keys) == (1, len(kernel.lines))


def test_the_log_shows_agents_text_inertly_and_keeps_it_private(kernel):
    assert "be \\x1b[2Jgood \\u202e" in kernel.cli("audit", "log")
    assert kernel.cli("audit", "log", "--json", "--payloads").replace("\n", "").isprintable()
    assert kernel.records("TaskStarted")[0]["payloads"]["goal"] == "be \x1b[2Jgood \u202e"
    assert b"private" not in b"".join(kernel.lines)
    assert stat.S_IMODE(kernel.home.stat().st_mode) == 0o700
