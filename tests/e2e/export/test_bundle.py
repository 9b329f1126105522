import base64
import hashlib
import io
import json
import os
from itertools import pairwise

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import to_builtins

import hkos
from hkos.abi.errors import KernelError
from hkos.home import Home
from hkos_tcb import chain
from hkos_tcb.disk import Segments
from hkos_userland.forensics.bundle import lines, opened
from hkos_userland.forensics.bundle.checking import Checked
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.source import Missing


def payloads(bundle, kind, task):
    chosen = bundle.records(Selection(kinds=(kind,), tasks=(task,)))
    return [bundle.payloads(record) for _, record in chosen]


def line(value):
    return json.dumps(to_builtins(value), separators=(",", ":")).encode() + b"\n"


def signed(key, body):
    seal = chain.sign(key, 0, hashlib.sha256(body).digest(), "bundle")
    return body + line(lines.Signature(seal))


def forged(records):
    """What anybody can make, with a key of their own."""
    key, position = Ed25519PrivateKey.generate(), chain.Chain()
    body = b"".join(position.extend(line(record)[:-1]) for record in records)
    public = key.public_key().public_bytes_raw().hex()
    point = chain.sign(key, position.length, position.head)
    return signed(key, line(lines.Header(1, 0, [], [], [public], [], chain.Chain(), point)) + body)


def split(kernel, *lengths):
    """Begins a new file of the log after each of `lengths`, and gives the first."""
    log = Segments(kernel.home / "audit", ".log")
    parts = list(log.lines())
    for first, end in pairwise([0, *lengths, None]):
        log.path(sum(map(len, parts[:first]))).write_bytes(b"".join(parts[first:end]))
    return log.path(0)


def test_it_has_the_whole_tree_as_the_log_does_and_nothing_of_a_rival(incident):
    reader, tree = Reader(Home(incident.home)), Selection(tasks=(incident.task, incident.child))
    with opened(incident.bundle) as bundle:
        assert bundle.tasks == set(tree.tasks)
        assert list(bundle.records(tree)) == list(reader.records(tree))
        for _, record in reader.records(tree):
            assert bundle.payloads(record) == reader.payloads(record)
        assert not list(bundle.records(Selection(domain="rivals")))


def test_of_other_tasks_it_opens_only_what_its_own_were_given(incident):
    with opened(incident.bundle) as bundle:
        assert "acct-666" in payloads(bundle, "Wrote", incident.writer)[0]["value"]["text"]
        earlier = {
            kind: payloads(bundle, kind, incident.earlier)
            for kind in ("Settled", "Ruled", "Checkpointed", "Wrote", "Held")
        }
    assert earlier["Settled"] == [{"result": {"paid": 3}}]
    assert earlier["Ruled"] == [{"note": "checked by phone"}]
    assert earlier["Checkpointed"] == [{"state": {"step": 1}}]
    assert earlier["Wrote"] == [{"value": "first draft"}, {"value": Missing.ABSENT}]
    assert earlier["Held"][0]["args"]["amount"] == 600


def test_its_tasks_stand_at_every_record_as_they_did_in_the_log(incident):
    reader = Reader(Home(incident.home))
    with opened(incident.bundle) as bundle:
        for seq, _ in bundle.records(Selection(tasks=tuple(bundle.tasks))):
            part, whole = (source.state(seq).capabilities.tasks for source in (bundle, reader))
            assert part == {id: task for id, task in whole.items() if id in bundle.tasks}


def test_a_records_bundle_answers_on_a_machine_with_no_state_folder(incident, elsewhere):
    path = elsewhere.folder / "refund.bundle"
    incident.cli("audit", "export", incident.refund, "--out", path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert incident.writer in elsewhere.json("audit", "verify", "--bundle", path)["tasks"]
    here = incident.json("audit", "why", incident.refund)
    assert (
        elsewhere.json("audit", "why", incident.refund, "--bundle", path)["trails"]
        == (here["trails"])
    )
    assert incident.child in elsewhere.cli(
        "audit", "state", "--at", incident.refund, "--bundle", path
    )
    assert "No call differs" in elsewhere.cli("audit", "replay", "--bundle", path)
    stricter = (incident.folder / "hkos.toml").read_text().replace("targets = []", "")
    (elsewhere.folder / "hkos.toml").write_text(stricter)
    assert "acct-666" in elsewhere.cli("audit", "whatif", "--config", "hkos.toml", "--bundle", path)
    assert not elsewhere.home.exists()


def test_verify_says_what_an_outside_key_and_checkpoint_add(incident, elsewhere):
    verify = "audit", "verify", "--bundle", incident.bundle
    assert "anybody can make one" in elsewhere.cli(*verify).partition("Not proved")[2]
    # The key was kept before a rotation, and vouches for its successor.
    kept = incident.folder / "kept"
    found = elsewhere.json(*verify, "--public-key", f"{kept}.key", "--checkpoint", f"{kept}.json")
    assert found["key_given"]
    assert found["witnessed"] == json.loads(kept.with_suffix(".json").read_text())["length"]
    assert "anybody" not in str(found["unproved"])
    assert f"records after {found['witnessed']}" in str(found["unproved"])


def test_it_fails_against_another_key_or_another_history(incident, tmp_path):
    other, point = tmp_path / "other.key", tmp_path / "point.json"
    other.write_text(Ed25519PrivateKey.generate().public_key().public_bytes_raw().hex())
    with pytest.raises(KernelError, match="not signed by"), opened(incident.bundle, key=other):
        pass
    key, end = Ed25519PrivateKey.from_private_bytes(incident.first_signer), len(incident.log)
    for length in range(1, end + 2):
        point.write_bytes(line(chain.sign(key, length, b"x" * 32)))
        why = "says nothing" if length > end else "not the one that your checkpoint signed"
        with pytest.raises(KernelError, match=why), opened(incident.bundle, point):
            pass


def test_a_flip_a_cut_or_a_moved_line_is_detected(incident):
    data = incident.bundle.read_bytes()
    parts = data.splitlines(keepends=True)
    # Every byte of the signature, which alone is outside what is signed, and a stride of the rest.
    places = [*range(0, len(data), 97), *range(len(data) - len(parts[-1]), len(data))]
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    changed += [data[:-1], data + b"\n", data + parts[1]]
    for n in range(len(parts) - 1):
        before, this, next, after = parts[:n], parts[n], parts[n + 1], parts[n + 2 :]
        ways = [], [next, *after], [next, this, *after], [this, this, next, *after]
        changed += [b"".join(before + rest) for rest in ways]
    Checked(io.BytesIO(data), None, None)
    for each in set(changed) - {data}:
        with pytest.raises(chain.Corrupt):
            Checked(io.BytesIO(each), None, None)


def test_a_record_cannot_be_hidden_behind_its_digest(incident):
    data = incident.bundle.read_bytes()
    ruled = next(each for each in data.splitlines(keepends=True) if b'"Ruled"' in each)
    digest = line(lines.Omitted(hashlib.sha256(lines.record_in(ruled)).digest()))
    with pytest.raises(chain.Corrupt, match="changed after it was signed"):
        Checked(io.BytesIO(data.replace(ruled, digest)), None, None)


def test_not_even_the_exporter_can_change_a_record_or_a_sealed_payload(incident):
    key = Ed25519PrivateKey.from_private_bytes((incident.home / "keys/signing.key").read_bytes())
    *parts, _ = incident.bundle.read_bytes().splitlines(keepends=True)
    body, first = b"".join(parts), {}
    for each in map(json.loads, reversed(parts)):
        first |= each
    header = parts[0].decode()
    sealed = next(json.loads(each)["reference"] for each in parts if b'"box"' in each)
    for old, new, why in (
        ('"approved":true', '"approved":false', "record .* is changed"),
        (first["box"], base64.b64encode(bytes(40)).decode(), "payload .* is changed"),
        (header, header + line(lines.Copy(sealed, b"1")).decode(), "given twice"),
        (json.loads(parts[-2]).get("digests") or first["digests"], "", "missing|do not lead"),
    ):
        with pytest.raises(chain.Corrupt, match=why):
            Checked(io.BytesIO(signed(key, body.replace(old.encode(), new.encode()))), None, None)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "does not begin as a bundle"),
        (b"PK\x03\x04\x1b[2J\n", "does not begin as a bundle"),
        (lines.MAGIC + b'"format":2}\n', "upgrade HKOS"),
        (lines.MAGIC + b'"x":' + b"[" * 100_000 + b"\n", "malformed"),
        (forged([{"at_ns": 1, "event": {"type": "Dispatched"}}]), "not such as a kernel"),
        (forged([{"at_ns": 10**30, "event": {"type": "Stopped"}}]), "line 2 is malformed"),
    ],
    ids=["empty", "another format", "later", "deep", "impossible", "timeless"],
)
def test_a_strangers_file_gets_a_clear_error(elsewhere, content, why):
    (elsewhere.folder / "x.bundle").write_bytes(content)
    done = elsewhere.run("audit", "log", "--bundle", "x.bundle")
    assert (done.returncode, done.stdout) == (1, "")
    assert why in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_HELD_BYTES", "MAX_LINE_BYTES"])
def test_a_bundle_past_a_limit_is_refused(incident, monkeypatch, limit):
    monkeypatch.setattr(lines, limit, 1000)
    with pytest.raises(KernelError, match=r"0 [MG]B"), opened(incident.bundle):
        pass


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(KernelError, match="give a file"), opened(tmp_path / "pipe"):
        pass


def test_an_erased_task_is_exported_as_erased(twin):
    started = next(each for each in twin.log if each.get("task") == twin.task)
    Segments(twin.home / "keys", ".keys").wipe(started["event"]["task"]["slot"] * 64, 64)
    twin.cli("audit", "export", twin.task, "--out", "x.bundle")
    assert b'"type":"Key"' not in (twin.folder / "x.bundle").read_bytes()
    with opened(twin.folder / "x.bundle") as bundle:
        assert payloads(bundle, "TaskStarted", twin.task) == [{"goal": Missing.ERASED}]


def test_a_task_whose_start_is_retired_takes_its_part_of_the_snapshot(twin):
    split(twin, int(twin.snapshot.stem)).unlink()
    twin.cli("audit", "export", twin.child, "--out", "x.bundle")
    whole = Reader(Home(twin.home)).state(twin.refund)
    with opened(twin.folder / "x.bundle") as bundle:
        assert bundle.proof.inherited
        assert bundle.state(twin.refund).capabilities.tasks == whole.capabilities.tasks
        assert bundle.payload(bundle.state().ledger.entries["support/payer/draft"].reference) == (
            "first draft"
        )
        assert len(bundle.state(0).capabilities.keys) == 1
    assert "No call differs" in twin.cli("audit", "replay", "--bundle", "x.bundle")


def test_a_late_incident_needs_no_digests_of_what_came_before(twin, monkeypatch):
    (twin.folder / "hkos.toml").write_text("[kernel]\nlisten = '127.0.0.1:0'\n[agents.late]")
    monkeypatch.setenv("HKOS_HOME", str(twin.home))
    split(twin, 10, 20)
    with twin, hkos.connect(twin.key("late")) as task:
        task.mem_write("note", "late")
        twin.cli("audit", "export", task.id, "--out", "live.bundle")
    with opened(twin.folder / "live.bundle") as bundle:
        assert bundle.proof.first == len(twin.log) + 1
        assert payloads(bundle, "Wrote", task.id) == [{"value": "late"}]


def test_nothing_is_exported_from_a_log_that_was_changed(twin):
    (path,) = (twin.home / "audit").glob("*.log")
    path.write_bytes(path.read_bytes().replace(b'"agent":"rival"', b'"agent":"other"'))
    done = twin.run("audit", "export", twin.task, "--out", "x.bundle")
    assert done.returncode == 1
    assert "the log does not verify" in done.stderr
    assert [each.name for each in twin.folder.iterdir()] == ["twin"]
