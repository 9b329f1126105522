import pytest
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.core import Case, Lease, Reserve
from hkos.abi.errors import Refusal
from hkos.abi.policy import SCALE, Limit, Policy, ToolRule
from hkos.abi.tasks import Task
from hkos_tcb.admission import Admission
from hkos_tcb.invariant import Halt

S = 10**9
HOUR = 3600 * S
TASK = Task("t", "a", "d", "k", 0, 1, [], {})


class Desk:
    def __init__(self, **rule):
        rule = ToolRule(True, **{"risk": "args.amount"} | rule)
        self.state, self.now, self.log = Admission(), 0, []
        self.commit(ev.Booted(1, "hybrid", Policy({}, {"pay": rule})))

    def commit(self, event, call="", task="t"):
        if not isinstance(event, Refusal):
            self.log.append(ev.Record(self.now, event, call, task, "a"))
            self.state.apply(self.log[-1])
        return event

    def reserve(self, call, amount, limits, key=None, **case):
        asked = ev.Reserved("pay", 0, limits, f"pay {amount}", key, case.get("joins", False))
        asking, args = Reserve(call, "t", "pay", b"", key, Case(**case)), {"amount": amount}
        decided = self.state.decide_reserve(asking, asked, TASK, args, now_ns=self.now)
        return self.commit(decided, call)

    def end(self, call, outcome):
        self.commit(ev.Dispatched(), call)
        self.commit(self.state.decide_settle(call, outcome), call)

    def lease(self, task, limits, used, need, want):
        event, _ = self.state.decide_lease(Lease(task, used, need, want), limits, now_ns=self.now)
        return self.commit(event, task=task).held


def admitted(event):
    return isinstance(event, ev.Reserved)


def test_spending_ages_out_of_a_window_and_a_reservation_never_does():
    desk, hourly = Desk(), {"host": Limit(100 * SCALE, HOUR)}
    desk.reserve("spent", 60, hourly)
    desk.end("spent", "committed")
    desk.reserve("held", 40, hourly)
    desk.now = HOUR - 1
    assert not admitted(desk.reserve("early", 1, hourly))
    desk.now = 30 * HOUR
    assert not admitted(desk.reserve("too much", 61, hourly))
    assert admitted(desk.reserve("fits", 60, hourly))


def test_tenths_add_up_exactly():
    desk, one = Desk(), {"host": Limit(SCALE)}
    assert [admitted(desk.reserve(f"{n}", 0.1, one)) for n in range(11)] == [True] * 10 + [False]


def test_a_permit_works_once_for_its_own_task_and_arguments():
    desk = Desk()
    desk.reserve("c", 5, {})
    stranger = Task("other", "a", "d", "k", 0, 1, [], {})
    for call, task, terms in (("c", TASK, "pay 6"), ("c", stranger, "pay 5"), ("d", TASK, "pay 5")):
        assert isinstance(desk.state.decide_dispatch(call, task, terms), Refusal)
    assert desk.commit(desk.state.decide_dispatch("c", TASK, "pay 5"), "c") == ev.Dispatched()
    assert isinstance(desk.state.decide_dispatch("c", TASK, "pay 5"), Refusal)


def test_an_effect_that_was_never_dispatched_cannot_be_in_doubt():
    desk = Desk()
    desk.reserve("c", 5, {})
    assert desk.state.decide_settle("c", "in_doubt") == ev.Settled("not_applied")


@pytest.mark.parametrize(
    ("outcome", "again"),
    [("committed", "Repeated"), ("in_doubt", "InDoubt"), ("not_applied", "Reserved")],
)
def test_what_a_key_gets_the_second_time(outcome, again):
    desk = Desk()
    desk.reserve("first", 5, {}, "key")
    assert desk.reserve("meanwhile", 5, {}, "key").code == "Unavailable"
    desk.end("first", outcome)
    second = desk.reserve("second", 5, {}, "key")
    assert getattr(second, "code", type(second).__name__) == again


@pytest.mark.parametrize(
    ("name", "event", "call"),
    [
        ("budget", ev.Reserved("pay", 6 * SCALE, {"host": Limit(10 * SCALE)}, ""), "d"),
        ("at most once", ev.Reserved("pay", 0, {}, "", "key"), "d"),
        ("permit", ev.Dispatched(), "d"),
        ("permit", ev.Settled("committed"), "c"),
    ],
)
def test_a_record_that_breaks_an_invariant_stops_the_process(name, event, call):
    desk = Desk()
    desk.reserve("c", 5, {"host": Limit(10 * SCALE)}, "key")
    with pytest.raises(Halt, match=name):
        desk.commit(event, call)


def test_a_lease_takes_its_need_and_only_a_small_share_of_the_rest():
    desk, limits = Desk(), {"host": Limit(1700)}
    assert desk.lease("a", limits, 0, 100, 10**6) == 200
    assert desk.lease("b", limits, 0, 2000, 10**6) == 1500
    assert desk.lease("a", limits, 250, 10, 10) == 0
    assert desk.lease("b", limits, 0, 0, 0) == 0
    assert desk.lease("a", limits, 0, 2000, 2000) == 1450


def test_a_charge_that_races_its_tasks_end_neither_overdraws_nor_spoils_the_log():
    desk, limits = Desk(), {"host": Limit(), "task t": Limit(100 * SCALE)}
    desk.commit(ev.TaskStarted(Task("t", "a", "d", "k", 0, 1, [], {"risk": limits, "tokens": {}})))
    assert admitted(desk.reserve("before", 60, limits))
    desk.commit(ev.TaskEnded(["t"], "exited"))
    assert desk.reserve("after", 60, limits).code == "Denied"
    # Another process wrote the end, which may reach the log first.
    desk.log[-2:] = desk.log[:-3:-1]
    replayed = Admission()
    for record in desk.log:
        replayed.apply(record)
    assert {level: a.reserved for level, a in replayed.risk.accounts.items()} == {
        "host": 60 * SCALE
    }


def test_an_approval_fits_one_call_once_and_lapses():
    desk = Desk(approve_if="args.amount > 5.0")
    assert isinstance(desk.reserve("hold", 6, {}), ev.Held)
    assert desk.reserve("again", 6, {}).id == "hold"
    desk.commit(ev.Ruled(approved=True), "hold")
    assert isinstance(desk.reserve("other", 7, {}), ev.Held)
    assert desk.reserve("used", 6, {}).approval == "hold"
    assert isinstance(desk.reserve("anew", 6, {}), ev.Held)
    desk.commit(ev.Ruled(approved=True), "anew")
    desk.commit(ev.Ruled(approved=False), "other")
    assert desk.reserve("denied", 7, {}).code == "Denied"
    desk.now = 24 * HOUR
    assert isinstance(desk.reserve("late", 6, {}), ev.Held)


def test_an_approval_covers_neither_the_budget_nor_a_higher_price():
    desk, limits = Desk(approve_if="true"), {"host": Limit(10 * SCALE)}
    for amount in (6, 7):
        desk.reserve(f"hold {amount}", amount, limits)
        desk.commit(ev.Ruled(approved=True), f"hold {amount}")
    assert admitted(desk.reserve("first", 6, limits))
    assert desk.reserve("second", 7, limits).code == "OverBudget"
    dearer = ToolRule(True, "args.amount * 2.0", approve_if="true")
    desk.commit(ev.Reloaded(Policy({}, {"pay": dearer})))
    assert isinstance(desk.reserve("third", 7, {}), ev.Held)


def test_an_approval_does_not_outlast_a_change_of_the_tools_owner():
    desk = Desk(approve_if="true")
    for call, amount, approved in (("ours", 6, True), ("denied", 7, False)):
        desk.reserve(call, amount, {})
        desk.commit(ev.Ruled(approved), call)
    desk.reserve("waiting", 8, {})
    desk.commit(ev.Reloaded(replace(desk.state.policy, owners={"pay": ["lender", "d"]})))
    for amount in (6, 8):
        held = desk.reserve(f"theirs {amount}", amount, {})
        assert (type(held), held.lender) == (ev.Held, "lender")
    assert desk.reserve("again", 7, {}).code == "Denied"


def test_an_appeal_runs_nothing_and_its_approval_overrules_a_rule_once():
    desk = Desk(deny_if="true")
    assert desk.reserve("refused", 6, {}).code == "Denied"
    assert desk.reserve("appeal", 6, {}, appealed=True).concerns == ["deny_if", "appeal"]
    assert desk.reserve("waiting", 6, {}).code == "ApprovalPending"
    desk.commit(ev.Ruled(approved=True), "appeal")
    assert admitted(desk.reserve("once", 6, {}))
    assert desk.reserve("twice", 6, {}).code == "Denied"


def test_an_agent_cannot_bury_the_approver(monkeypatch):
    monkeypatch.setattr("hkos_tcb.holds.MAX_PER_AGENT", 2)
    desk = Desk(risk=None)
    kinds = [type(desk.reserve(f"{n}", n, {})) for n in range(3)]
    assert kinds == [ev.Held, ev.Held, Refusal]


def test_a_grant_and_a_refund_count_for_one_window_only():
    desk, hourly = Desk(), {"host": Limit(100 * SCALE, HOUR)}
    desk.reserve("doubted", 100, hourly)
    desk.end("doubted", "in_doubt")
    desk.commit(ev.Granted("host", "risk", 30 * SCALE))
    assert desk.state.risk.tightest(hourly, desk.now) == (30 * SCALE, "host")
    desk.now = 2 * HOUR
    desk.reserve("later", 90, hourly)
    desk.end("later", "committed")
    desk.commit(ev.Resolved(applied=False), "doubted")
    assert desk.state.risk.tightest(hourly, desk.now) == (10 * SCALE, "host")
    assert desk.state.risk.accounts["host"].spent == 90 * SCALE


def test_only_an_idempotent_tool_runs_again_from_doubt_and_is_not_charged_again():
    desk = Desk(idempotent=True)
    desk.reserve("first", 5, {}, "key")
    desk.end("first", "in_doubt")
    assert desk.reserve("other", 6, {}, "key").code == "Invalid"
    assert desk.reserve("second", 5, {}, "key").risk == 0


def test_the_gates_own_key_lasts_until_delivery_or_for_an_hour():
    desk = Desk()
    for call, then in (("a", ev.Delivered("key")), ("b", None)):
        assert admitted(desk.reserve(call, 5, {}, "key", joins=True))
        desk.end(call, "committed")
        assert desk.reserve("retry", 5, {}, "key", joins=True) == ev.Repeated(call)
        if then:
            desk.commit(then)
    desk.now = HOUR + 1
    assert admitted(desk.reserve("c", 5, {}, "key", joins=True))


def test_a_rerun_that_fails_leaves_the_first_in_doubt_with_its_charge():
    desk = Desk(idempotent=True)
    desk.reserve("first", 5, {"host": Limit()}, "key")
    desk.end("first", "in_doubt")
    for outcome, doubts in (("not_applied", ["first"]), ("in_doubt", ["first"]), ("committed", [])):
        desk.reserve(outcome, 5, {"host": Limit()}, "key")
        desk.end(outcome, outcome)
        assert (list(desk.state.doubts), desk.state.risk.accounts["host"].spent) == (
            doubts,
            5 * SCALE,
        )


def test_neither_an_approval_nor_a_rerun_passes_a_ban_that_came_later():
    desk = Desk(idempotent=True)
    desk.reserve("doubted", 5, {}, "key")
    desk.end("doubted", "in_doubt")
    desk.reserve("appeal", 6, {}, appealed=True)
    desk.commit(ev.Ruled(approved=True), "appeal")
    banned = ToolRule(True, "args.amount", deny_if="true", idempotent=True)
    desk.commit(ev.Reloaded(Policy({}, {"pay": banned})))
    assert desk.reserve("rerun", 5, {}, "key").code == "Denied"
    assert desk.reserve("approved", 6, {}).concerns == ["deny_if"]
    assert desk.state.open == {}


def test_one_tasks_hold_does_not_stop_another_that_can_trace_the_target():
    desk = Desk()
    assert isinstance(desk.reserve("misled", 5, {}, untraced=True), ev.Held)
    assert admitted(desk.reserve("honest", 5, {}))


@pytest.mark.parametrize("late", [1, 2])
def test_a_ruling_or_its_use_may_follow_the_erasure_of_its_hold_in_the_log(late):
    held = ev.Record(0, ev.Held("pay", 1, {}, "pay 1", [], HOUR), "h", sealed={"args": ["7:0:0:0"]})
    used = ev.Reserved("pay", 1, {}, "pay 1", approval="h")
    log, state = [held, ev.Record(0, ev.Ruled(True), "h"), ev.Record(0, used, "c")], Admission()
    log.insert(late, ev.Record(0, ev.Erased([7])))
    for record in log:
        state.apply(record)
    assert (state.holds.live(0), list(state.open)) == ({}, ["c"])


def test_after_a_backup_is_restored_effects_wait_until_it_is_reconciled():
    desk = Desk(approve_if="args.amount > 5")
    desk.reserve("hold", 6, {})
    desk.commit(ev.Ruled(True), "hold")
    desk.commit(ev.Recovered())
    assert desk.reserve("plain", 1, {}).concerns == ["restored"]
    assert desk.reserve("approved before", 6, {}).concerns == ["approve_if", "restored"]
    desk.commit(ev.Reconciled())
    assert admitted(desk.reserve("after", 2, {}))
