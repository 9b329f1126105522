"""`hkos audit log` and `state`, and the other queries once records or payloads are gone."""

import json
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi import records as ev
from hkos.home import Home
from hkos_tcb import snapshots

AGENTS = """
[agents.one]
tools = ["refund", "pay", "lookup"]
risk_budget = 1000
[agents.two]
tools = ["lookup"]
"""


def now():
    return datetime.now(UTC).isoformat()


def kinds(kernel, *filters):
    return [record["event"]["type"] for record in kernel.json("audit", "log", *filters)]


def test_the_log_is_filtered_and_the_past_is_rebuilt(boot):
    kernel = boot(AGENTS)
    with hkos.connect(kernel.key("one")) as task:
        task.mem_write("note", "early\x1b[2J")
        task.irrev_commit("refund", {"amount": 3})
        between = now()
        task.mem_write("note", "late")
        task.irrev_commit("refund", {"amount": 4})
        with pytest.raises(hkos.ApprovalPending):
            task.irrev_commit("pay", {"amount": 600})
    with hkos.connect(kernel.key("two")) as other, pytest.raises(hkos.Denied):
        other.irrev_commit("refund", {"amount": 1})
    kernel.down()

    assert kinds(kernel, "--tool", "refund") == ["Reserved", "Reserved", "Refused"]
    assert kinds(kernel, "--tool", "refund", "--since", between, "--agent", "one") == ["Reserved"]
    assert kinds(kernel, "--verdict", "held", "--task", task.id, "--since", "2h") == ["Held"]
    assert kinds(kernel, "--domain", "nobody") == []
    last = kernel.json("audit", "log", "--until", between)[-1]
    assert kinds(kernel, "--first", last["seq"] + 1)[0] == "Wrote"

    def state(*at):
        then = kernel.json("audit", "state", *at)
        spent = next(b for b in then["budgets"] if (b["level"], b["unit"]) == ("agent one", "risk"))
        tasks, values = [t["id"] for t in then["tasks"]], [m["value"] for m in then["memory"]]
        return tasks, spent["spent"], values, len(then["held"])

    assert state("--at", between) == ([task.id], 3, ["early\x1b[2J"], 0)
    assert state("--at", last["seq"]) == state("--at", between)
    assert state() == ([], 7, ["late"], 1)
    assert "early\\x1b[2J" in kernel.cli("audit", "state", "--at", between)
    for at, status, says in (("9999", 1, "is not in"), ("1w", 1, "before"), ("soon", 2, "no time")):
        done = kernel.run("audit", "state", "--at", at)
        assert (done.returncode, says in done.stderr) == (status, True)


def test_following_goes_on_across_a_restart(boot):
    kernel = boot(AGENTS)
    command = [sys.executable, "-m", "hkos", "audit", "log", "--follow", "--json"]
    with subprocess.Popen(command, env=kernel.env, stdout=subprocess.PIPE) as follower:
        try:
            seen = [json.loads(follower.stdout.readline())]
            kernel.down()
            kernel.up().key("one")
            while seen[-1]["event"]["type"] != "KeyCreated":
                seen.append(json.loads(follower.stdout.readline()))
        finally:
            follower.send_signal(signal.SIGINT)
    assert (follower.returncode, seen) == (0, kernel.json("audit", "log"))


def test_queries_outlive_retired_records_and_erased_payloads(boot):
    kernel = boot(AGENTS)
    home, key = Home(kernel.home), kernel.key("one")
    with hkos.connect(key) as task:
        task.irrev_commit("refund", {"amount": 3})
        with pytest.raises(hkos.ApprovalPending):
            task.irrev_commit("pay", {"amount": 600})
        operator.ask(home, core.Declare(ev.Retired(0)))  # which ends the segment
        operator.ask(home, core.Sign())
        length = int(snapshots.take(home).stem)
        operator.ask(home, core.Declare(ev.Retired(length)))
        task.irrev_commit("refund", {"amount": 4})
        operator.ask(home, core.Sign())
        min(home.audit.iterdir()).unlink()

        assert [(each["id"], each["started"]) for each in kernel.json("ps")] == [(task.id, None)]
        assert kernel.budget("agent one")["spent"] == 7
        assert [each["args"] for each in kernel.json("approvals")] == [{"amount": 600}]
        assert len(kernel.json("key", "list")) == 1
        (effect,) = kernel.json("audit", "log", "--tool", "refund")
        assert kernel.json("policy", "explain", effect["seq"])["verdict"] == "allowed"
        assert f"begins at record {length + 1}" in kernel.cli("audit", "verify")

    slot = ev.slot_of(effect["sealed"]["args"][0])
    operator.ask(home, core.Declare(ev.Erased([slot], [task.id])))
    assert "refund (erased) at risk 4" in kernel.cli("audit", "log")
    assert "erased" in kernel.cli("policy", "explain", effect["seq"])
    assert kernel.json("audit", "verify", "--payloads")["erased"] > 0
