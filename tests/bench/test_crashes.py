"""The simulator passes the core as it is, and fails one that is broken, under the right name."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from random import Random

import pytest
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos_bench.crashes.customers import GRANT, Customers, Order
from hkos_bench.crashes.simulator.life import SWEEP, live
from hkos_bench.crashes.violation import Violations
from hkos_tcb import admission, audit, capabilities, disk, snapshots
from hkos_tcb.admission import Admission
from hkos_tcb.audit import Audit
from hkos_tcb.budgets import Account
from hkos_tcb.invariant import Halt
from hkos_tcb.ledger import Ledger

SEEDS = range(SWEEP - 1, 60 * SWEEP, SWEEP - 1)
"""Each of another story."""


def bench(*options):
    command = [sys.executable, "-m", "hkos", "bench", "crashes", "--json", *map(str, options)]
    return json.loads(subprocess.check_output(command))


def test_a_short_run_of_crashes_and_kills_breaks_nothing():
    report = bench("--crashes", 150, "--kills", 8, "--seed", SWEEP - 4)
    figures = report["figures"]
    assert figures["violations"] == 0, report["tables"]
    assert (figures["simulated_crashes"], figures["kills"]) == (150, 8)
    simulated = """crashes_power crashes_core crashes_fast_path crashes_full_disk crashes_in_hybrid
        crashes_in_macro crashes_in_micro writes_torn messages_lost effects_in_doubt snapshots"""
    assert all(figures[f"simulated_{name}"] for name in simulated.split())
    real = "kills_core kills_fast_path kills_spawner kills_everything effects_in_flight_per_kill"
    assert all(figures[name] for name in real.split())


def test_a_seed_replays_exactly_in_any_process():
    program = f"from {live.__module__} import live; print(live({SEEDS[0]}).head)"
    elsewhere = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    assert live(SEEDS[0]).head == elsewhere != live(SEEDS[1]).head


def forget_spending(real, account, amount, at_ns):
    real(account, 0, at_ns)


def take_any_arguments(real, state, call, task, fingerprint):
    effect = state.open.get(call)
    return real(state, call, task, effect.terms.fingerprint if effect else fingerprint)


def take_doubt_for_failure(real, state, call, outcome):
    return real(state, call, "not_applied" if outcome == "in_doubt" else outcome)


def answer_early(kind):
    def append(real, log, call):
        return real(log, replace(call, durable=False) if type(call.record.event) is kind else call)

    return append


def write_the_log_first(real, parts):
    real(parts[::-1])


def inherit_everything(real, parent, call, id, now_ns):
    return real(parent, replace(call, only={}), id, now_ns)


def mix_domains(real, ledger, key, now_ns=0):
    return real(ledger, key.replace("bank/", "shop/"), now_ns)


def never_expire(real, ledger, key, entry):
    real(ledger, key, replace(entry, expires_ns=0))


def drop_labels(real, ledger, key, entry):
    real(ledger, key, replace(entry, labels={}))


def trust_any_target(real, state, call, *args, **options):
    return real(state, replace(call, case=replace(call.case, untraced=False)), *args, **options)


def wave_through(real, *args, **options):
    quote = real(*args, **options)
    return (0, []) if isinstance(quote, Refusal) else quote


async def ignore_a_full_disk(real, log, write, *args, **options):
    with suppress(Halt):
        await real(log, write, *args, **options)


def keep_a_torn_line(real, segments, torn_bytes):
    real(segments, 0)


def forget_used_keys(real, store, at_most=None):
    state = real(store, at_most)
    state.admission.done.clear()
    return state


def do_nothing(*_):
    pass


@pytest.mark.parametrize(
    ("promise", "owner", "name", "fault"),
    [
        ("budget", Account, "spend", forget_spending),
        ("permit", Admission, "decide_dispatch", take_any_arguments),
        ("at most once", Admission, "decide_settle", take_doubt_for_failure),
        ("causes first", Audit, "append", answer_early(ev.Dispatched)),
        ("causes first", audit, "_write", write_the_log_first),
        ("acknowledged is durable", Audit, "append", answer_early(ev.Wrote)),
        ("acknowledged is durable", disk, "sync", do_nothing),
        ("narrowing", capabilities, "_narrow", inherit_everything),
        ("domains", Ledger, "get", mix_domains),
        ("taint", Ledger, "_put", drop_labels),
        ("taint", Admission, "decide_reserve", trust_any_target),
        ("fail closed", admission, "price", wave_through),
        ("fail closed", Audit, "_on_disk", ignore_a_full_disk),
        ("the log verifies", disk.Segments, "trim", keep_a_torn_line),
        ("snapshots agree", snapshots, "load", forget_used_keys),
        ("erasure", disk.Segments, "wipe", do_nothing),
        ("erasure", Ledger, "_put", never_expire),
        ("erasure", Ledger, "_drop", do_nothing),
    ],
)
def test_a_broken_core_fails_under_the_name_of_what_it_breaks(
    monkeypatch, promise, owner, name, fault
):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: fault(real, *args, **options))
    assert promise in (broken for seed in SEEDS for broken, _ in live(seed).violations)


@pytest.mark.parametrize(
    ("amount", "runs", "broken"),
    [
        (GRANT, 1, []),
        (1, 2, ["at most once"]),
        (GRANT + 1, 1, ["budget"]),
        (1, 0, ["acknowledged is durable"]),
    ],
)
def test_the_ledger_of_the_real_tool_is_held_against_the_clients(tmp_path, amount, runs, broken):
    (ledger := tmp_path / "ledger").write_text("0\n" * runs)
    customers = Customers(ledger, Random(0), Violations(), Counter())
    customers.orders.append(Order(0, "payer", amount, confirmed=True))
    customers.reconcile()
    assert [promise for promise, _ in customers.violations.found] == broken
