"""Admission beside a model of it that is nothing but lists and sums."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from hkos.abi import records as ev
from hkos.abi.core import Reserve
from hkos.abi.policy import SCALE, Limit, Policy, ToolRule
from hkos.abi.tasks import Task
from hkos_tcb.admission import Admission

MINUTE = 60 * 10**9
# Time moves in steps of seven minutes, so nothing lands within a second of the hour's edge.
STEP, HOUR = 7 * MINUTE, 60 * MINUTE
LIMITS = {"host": (300, None), "a": (100, HOUR), "b": (150, None)}
AGENTS, NEEDS_APPROVAL = st.sampled_from("ab"), 50


class Both(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.real, self.log, self.now = Admission(), [], 0
        pay = ToolRule(True, "args.amount", approve_if=f"args.amount >= {NEEDS_APPROVAL}.0")
        self.commit(ev.Booted(1, "hybrid", Policy({}, {"pay": pay}, hold_ns=HOUR)))
        self.effects, self.grants, self.holds = [], [], {}

    def commit(self, event, call="", agent=""):
        self.log.append(ev.Record(self.now, event, call, "t", agent))
        self.real.apply(self.log[-1])

    def left(self, level):
        amount, window = LIMITS[level]

        def counts(at):
            return at is None or window is None or self.now - at < window

        ours = (e for e in self.effects if level in ("host", e["agent"]) and counts(e["ended"]))
        granted = sum(n for to, n, at in self.grants if to == level and counts(at))
        return max(0, amount + granted - sum(e["amount"] for e in ours if e["state"] != "undone"))

    def those(self, state):
        return [effect for effect in self.effects if effect["state"] == state]

    def expected(self, agent, amount, key):
        for effect in self.effects:
            if (
                key
                and (effect["agent"], effect["key"]) == (agent, key)
                and effect["state"] != "undone"
            ):
                again = {"open": "Unavailable", "committed": "Repeated", "in_doubt": "InDoubt"}
                return again[effect["state"]] if effect["amount"] == amount else "Invalid"
        if amount > min(self.left("host"), self.left(agent)):
            return "OverBudget"
        if hold := self.holds.get((agent, amount)):
            return {None: "ApprovalPending", False: "Denied", True: "Reserved"}[hold["approved"]]
        return "Held" if amount >= NEEDS_APPROVAL else "Reserved"

    @rule(
        agent=AGENTS,
        amount=st.sampled_from([0, 1, 30, 49, 50, 70]),
        key=st.sampled_from([None, "x", "y"]),
    )
    def ask(self, agent, amount, key):
        id, task = f"c{len(self.log)}", Task("t", agent, "d", "k", 0, 1, [], {})
        limits = {name: Limit(LIMITS[name][0] * SCALE, LIMITS[name][1]) for name in ("host", agent)}
        asked = ev.Reserved("pay", 0, limits, f"{agent} {amount}", key and f"{agent} {key}")
        call = Reserve(id, "t", "pay", b"", key)
        decided = self.real.decide_reserve(call, asked, task, {"amount": amount}, now_ns=self.now)
        verdict = getattr(decided, "code", type(decided).__name__)
        assert verdict == self.expected(agent, amount, key)
        if verdict == "Held":
            self.holds[agent, amount] = {"id": id, "approved": None, "until": self.now + HOUR}
        if verdict == "Reserved":
            self.holds.pop((agent, amount), None)
            terms = {"id": id, "agent": agent, "amount": amount, "key": key}
            self.effects.append(terms | {"state": "open", "ended": None})
        if isinstance(decided, ev.Event):
            self.commit(decided, id, agent)

    @precondition(lambda self: self.those("open"))
    @rule(data=st.data(), outcome=st.sampled_from(["committed", "not_applied", "in_doubt"]))
    def settle(self, data, outcome):
        effect = data.draw(st.sampled_from(self.those("open")))
        self.commit(ev.Dispatched(), effect["id"])
        self.commit(self.real.decide_settle(effect["id"], outcome), effect["id"])
        effect.update(state="undone" if outcome == "not_applied" else outcome, ended=self.now)

    @precondition(lambda self: self.those("in_doubt"))
    @rule(data=st.data(), applied=st.booleans())
    def resolve(self, data, applied):
        effect = data.draw(st.sampled_from(self.those("in_doubt")))
        self.commit(ev.Resolved(applied), effect["id"])
        effect["state"] = "committed" if applied else "undone"

    @precondition(lambda self: any(hold["approved"] is None for hold in self.holds.values()))
    @rule(approved=st.booleans())
    def answer(self, approved):
        hold = next(hold for hold in self.holds.values() if hold["approved"] is None)
        self.commit(ev.Ruled(approved), hold["id"])
        hold["approved"] = approved

    @rule(level=st.sampled_from(sorted(LIMITS)))
    def grant(self, level):
        self.commit(ev.Granted(level, "risk", 20 * SCALE))
        self.grants.append((level, 20, self.now))

    @rule(steps=st.sampled_from([1, 5, 9, 300]))
    def wait(self, steps):
        self.now += steps * STEP
        self.holds = {call: hold for call, hold in self.holds.items() if self.now < hold["until"]}

    @rule()
    def restart(self):
        self.real = Admission()
        for record in self.log:
            self.real.apply(record)

    @invariant()
    def the_same_is_left_at_every_level(self):
        for level, (amount, window) in LIMITS.items():
            limit = Limit(amount * SCALE, window)
            assert self.real.risk.left(level, limit, self.now) == self.left(level) * SCALE


TestAdmissionAgainstAModel = Both.TestCase
TestAdmissionAgainstAModel.settings = settings(
    max_examples=150, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
