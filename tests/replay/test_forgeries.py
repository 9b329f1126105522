"""A log whose verdicts are not those of its rules, and one that cannot be judged in full."""

import json
import shutil

import msgspec
import pytest
from msgspec.structs import replace

import hkos
from hkos.abi import records as ev
from hkos.abi.policy import SCALE
from hkos.abi.tasks import Capability
from hkos.home import Home
from hkos_tcb.store import Store
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.replay.again import replay
from tests.kernel import Kernel
from tests.replay.rig import desk, pay


class Forged(Reader):
    """As a faulty core would have written it: `forge` gives what stands for each record."""

    def __init__(self, kernel, forge):
        super().__init__(Home(kernel.home))
        self._forge = forge

    def records(self):
        made = (each for _, record in super().records() for each in self._forge(record))
        return enumerate(made, 1)


def costs(event, kind, amount):
    return isinstance(event, kind) and event.risk == amount * SCALE


def cheaper(event):
    return costs(event, ev.Reserved, 400) and replace(event, risk=4 * SCALE)


def unheld(event):
    if costs(event, ev.Held, 22):
        return ev.Reserved(
            event.tool, event.risk, event.limits, event.fingerprint, concerns=event.concerns
        )
    return None


def unapproved(event):
    return isinstance(event, ev.Ruled) and ev.Ruled(False)


def unbounded(event):
    return costs(event, ev.Reserved, 450) and replace(event, limits={})


def unrefused(tool):
    return lambda e: isinstance(e, ev.Refused) and e.target == tool and ev.Invoked(tool)


def refused_for_nothing(event):
    return isinstance(event, ev.Passed) and ev.Refused("call", event.tool, "Denied")


def waiting_for_nothing(event):
    refused = isinstance(event, ev.Refused) and event.code == "OverBudget" and event.target == "pay"
    return refused and ev.Refused("call", "pay", "ApprovalPending")


def on_another_model(event):
    refused = isinstance(event, ev.Refused) and event.target == "large"
    return refused and ev.Inferred("large", "end", 1, 1)


def wider(event):
    if isinstance(event, ev.TaskStarted) and event.task.agent == "borrower":
        held = [*event.task.capabilities, Capability("more", "call", "ticket")]
        return ev.TaskStarted(replace(event.task, capabilities=held))
    return None


@pytest.mark.parametrize(
    ("forge", "target", "field"),
    [
        (cheaper, "pay", "risk"),
        (unheld, "pay", "verdict"),
        (unapproved, "pay", "verdict"),
        (unbounded, "pay", "limits"),
        (unrefused("nap"), "nap", "verdict"),
        (unrefused("tweet"), "tweet", "verdict"),
        (unrefused("pay"), "pay", "verdict"),
        (refused_for_nothing, "visit", "verdict"),
        (waiting_for_nothing, "pay", "verdict"),
        (on_another_model, "large", "verdict"),
        (wider, "t-", "verdict"),
    ],
)
def test_a_verdict_that_the_rules_do_not_give_is_found(day, forge, target, field):
    log = Forged(day, lambda record: [replace(record, event=forge(record.event) or record.event)])
    first, *_ = replay(log).differences
    assert first.target.startswith(target)
    assert first.differs_in == [field]


def test_spending_ages_out_of_a_window(day):
    refused = (r for _, r in day.log.records() if getattr(r.event, "code", "") == "OverBudget")
    first_ns = next(refused).at_ns

    def pausing(minutes):
        pause_ns = minutes * 60 * 10**9
        return lambda r: [replace(r, at_ns=r.at_ns + pause_ns * (r.at_ns >= first_ns))]

    def wrongly_refused(minutes):
        found = replay(Forged(day, pausing(minutes))).differences
        return [each.args["amount"] for each in found if each.recorded.verdict == "refused"]

    assert (wrongly_refused(50), wrongly_refused(61)) == ([], [490, 490])


def test_a_connection_needs_a_listed_host(day):
    def forge(record):
        reached = replace(record, event=ev.Connected("db.example", 443, []), sealed={})
        return [record] + [reached] * costs(record.event, ev.Reserved, 400)

    (difference,) = replay(Forged(day, forge)).differences
    assert (difference.target, difference.replayed.rules) == ("db.example:443", ["hosts"])


def test_an_approval_fits_no_other_arguments(day):
    (other,) = (r.sealed for _, r in day.log.records() if costs(r.event, ev.Reserved, 21))

    def forge(record):
        return [replace(record, sealed=other) if costs(record.event, ev.Reserved, 600) else record]

    assert "approval" in replay(Forged(day, forge)).differences[0].differs_in


def test_a_hot_record_counts_once_and_by_when_its_call_began(day):
    honest = replay(day.log)
    assert (honest.differences, honest.undecided) == ([], {"unrecorded": 1})
    twice = Forged(day, lambda record: [record] * (1 + isinstance(record.event, ev.HotEvent)))
    assert replay(twice) == honest

    read = next(r for _, r in day.log.records() if isinstance(r.event, ev.Invoked))

    def after_its_task(took_ms):
        late = replace(read, call="late", at_ns=read.at_ns + 600 * 10**9)
        late = replace(late, event=replace(read.event, took_ms=took_ms))
        return Forged(day, lambda record: [record] + [late] * isinstance(record.event, ev.Stopped))

    assert replay(after_its_task(600_000)).differences == []
    assert "has ended" in replay(after_its_task(1)).differences[0].replayed.reason


def test_the_command_exits_with_1_on_a_difference(day, tmp_path):
    assert day.cli("audit", "replay").endswith("No call differs.\n")
    assert "no task t-0 is recorded" in day.run("audit", "replay", "t-0").stderr
    copy = Kernel(tmp_path, "")
    shutil.copytree(day.home, copy.home, ignore=shutil.ignore_patterns("run", "index"))
    store = Store(Home(copy.home))
    (paid,) = (record for record in store.records() if costs(record.event, ev.Reserved, 400))
    store.segments().append(store.chain.extend(msgspec.json.encode(replace(paid, call="again"))))
    done = copy.run("audit", "replay", "--json")
    assert (done.returncode, json.loads(done.stdout)["divergences"]) == (1, 1)
    assert "has ended" in copy.run("audit", "replay").stdout
    assert copy.json("audit", "replay", day.tasks.payer)["agreed"] == {"allowed": 5, "held": 1}


def test_what_is_erased_or_outside_a_bundle_is_counted_apart(tmp_path, monkeypatch):
    with desk(tmp_path, monkeypatch) as kernel:
        key = kernel.new_key("clerk")
        with hkos.connect(key) as first, hkos.connect(key) as second:
            assert [pay(first, 500) for _ in range(4)] == [None] * 4
            assert isinstance(pay(second, 1), hkos.OverBudget)
        kernel.cli("audit", "export", second.id, "--format", "bundle", "--out", "b")
        kernel.cli("audit", "erase", first.id, "--yes")
    for options, undecided in (((), {"erased": 4}), (("--bundle", "b"), {"outside": 1})):
        found = kernel.json("audit", "replay", *options)
        assert (found["undecided"], found["differences"]) == (undecided, [])
        found = kernel.json("audit", "whatif", *options)
        assert (found["undecided"], found["changes"]) == (undecided, [])
