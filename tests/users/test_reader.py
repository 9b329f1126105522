"""The reader process under bad input and load. The tests' own user, root, is its client here."""

import json
import os
import socket
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from msgspec import msgpack

from hkos import wire
from hkos.abi.envelope import wrap
from hkos.reader.__main__ import MAX_RUNNING_PER_USER, MAX_WAITING_PER_USER
from hkos.reader.answering import MAX_REQUEST_BYTES
from tests.kernel import eventually
from tests.users.rig import BLUE, SERVICE, TEAMS, connect, scratch_site


@pytest.fixture(scope="module")
def site():
    with scratch_site() as site, site.kernel(SERVICE) as site.running:
        yield site
        assert {p["restarts"] for p in site.running.json("status")["helpers"]} == {0}


def dial(site):
    stream = socket.socket(socket.AF_UNIX)
    stream.connect(str(site.running.lobby / "reader.sock"))
    stream.settimeout(60)
    return stream


def request(kind, **fields):
    return wire.frame(msgpack.encode(wrap(1, kind, fields)))


@pytest.mark.parametrize(
    ("sent", "says"),
    [
        (wire.frame(b"\xc1 nonsense"), "must be [id, kind, body]"),
        (wire.frame(b"\x93\x01\xa3Log" + b"\x91" * 60_000), "must be [id, kind, body]"),
        ((MAX_REQUEST_BYTES + 1).to_bytes(4), "past the limit"),
        (request("Reload"), "not a call"),
        (request("Log", selection=7), "malformed Log"),
    ],
    ids=["nonsense", "deep", "large", "unknown", "mistyped"],
)
def test_a_bad_request_gets_a_refusal(site, sent, says):
    with dial(site) as stream:
        stream.sendall(sent)
        kind, refusal = json.loads(stream.makefile().readline())
    assert (kind, says in refusal["message"]) == ("error", True)


def test_without_landlock_it_still_knows_its_askers_and_cannot_write_the_log():
    with scratch_site() as site:
        site.running = kernel = site.kernel(SERVICE)
        kernel.env["HKOS_LANDLOCK_ABI"] = "0"
        with kernel:
            site.blue.key("navy_clerk")
            assert f"[by {BLUE}]" in site.blue.cli("audit", "log")
            reader = psutil.Process(kernel.pids()["reader"])
            with dial(site):
                (child,) = eventually(reader.children)
                eventually(lambda: "Seccomp:\t2" in Path(f"/proc/{child.pid}/status").read_text())
                log = f"/proc/{child.pid}/root{kernel.home}/audit"
                assert (os.access(log, os.R_OK), os.access(log, os.W_OK)) == (True, False)


def test_an_argument_that_is_no_text_is_refused(site):
    assert "not valid UTF-8" in site.red.refused("approvals", "\udcff")


def test_one_user_who_fills_their_share_delays_nobody_else(site):
    reader = psutil.Process(site.running.pids()["reader"])
    with ExitStack() as stack:
        stalled = [stack.enter_context(dial(site)) for _ in range(MAX_RUNNING_PER_USER)]
        eventually(lambda: len(reader.children()) == MAX_RUNNING_PER_USER)
        for child in (children := reader.children()):
            child.suspend()  # or it would soon give up on its silent client
        *waiting, extra = (stack.enter_context(dial(site)) for _ in range(MAX_WAITING_PER_USER + 1))
        assert "queries of yours are waiting" in extra.makefile().readline()
        assert site.red.json("ps") == []

        waiting[0].sendall(request("AskStanding"))
        for child in children:
            child.resume()
        assert stalled[0].recv(1) == b""  # It sent nothing, and is dropped.
        assert '"operator":true' in waiting[0].makefile().readline()


def test_an_answer_under_way_stops_when_its_asker_is_removed_and_says_so(site, monkeypatch):
    with connect(site.running, site.blue.key("navy_clerk"), monkeypatch) as task:
        for n in range(40):  # More than the pipes between the reader and this test can hold.
            task.mem_write("note", f"{n:050000}")
    with site.blue.start("-m", "hkos", "audit", "log", "--json", "--payloads") as log:
        assert log.stdout.read(1) == "["
        site.running.configure(TEAMS.replace(f'users = ["{BLUE}"]', ""))
        site.running.cli("reload")
        rest, complaint = log.communicate()
    assert (log.returncode, "cut short" in complaint) == (1, True)
    assert f"{39:050000}" not in rest
