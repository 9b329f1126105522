"""Admission of irreversible effects, and leases of tokens. No I/O.

An effect is `reserved`, then `dispatched`, then `committed`, `not_applied` or `in_doubt`. Its
risk is held from the first step, and is given back only if it was not applied.
"""

from typing import Any, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.core import Grant, Lease, Reserve
from hkos.abi.errors import Denied, InDoubt, Invalid, OverBudget, Refusal, Unavailable
from hkos.abi.policy import Limits, Policy, ToolRule, closest, show
from hkos.abi.tasks import CONFIDENTIAL, Task, gone
from hkos_tcb.budgets import Account, Budgets
from hkos_tcb.holds import WHY, Holds
from hkos_tcb.invariant import invariant
from hkos_tcb.pricing import price

NEXT = {
    "reserved": ("dispatched", "not_applied", "released"),
    "dispatched": ("committed", "not_applied", "in_doubt"),
}

JOIN_NS = 3600 * 10**9
"""How long a result that never reached its caller waits for a call with no key to join it."""

BANS = {"deny_if", "confidential", "restored"}

SPARE_SHARE = 16
"""A lease takes at most this part of what is left beyond its need, since a crash forfeits it."""

IGNORED = set(get_args(ev.HotEvent | ev.LedgerEvent))

Decision = ev.Reserved | ev.Repeated | ev.Held | Refusal


class Effect(Struct):
    record: ev.Record
    terms: ev.Reserved
    state: str = "reserved"
    result: str = ""
    ended_ns: int = 0
    redone: "Effect | None" = None
    """The one in doubt that this runs again, and that stays so unless this commits."""


class Admission(Struct):
    policy: Policy = field(default_factory=Policy)
    risk: Budgets = field(default_factory=lambda: Budgets("risk"))
    tokens: Budgets = field(default_factory=lambda: Budgets("tokens"))
    open: dict[str, Effect] = {}
    doubts: dict[str, Effect] = {}
    by_key: dict[str, Effect] = {}
    done: dict[str, tuple[str, str, str]] = {}
    """A key that is used for good keeps only its effect's id, fingerprint and result."""
    holds: Holds = field(default_factory=Holds)
    leases: dict[str, tuple[ev.Record, ev.Leased]] = {}
    pinned: dict[str, str] = {}
    suspended: dict[str, str] = {}
    restored: bool = False

    def __post_init__(self) -> None:
        live = self.open | self.doubts  # A snapshot holds twice what must be one object.
        self.by_key = {key: live.get(each.record.call, each) for key, each in self.by_key.items()}

    def result(self, key: str | None) -> str:
        first = self.by_key.get(key := key or "")
        return first.result if first else self.done.get(key, [""])[-1]

    def decide_reserve(
        self, call: Reserve, asked: ev.Reserved, task: Task, args: dict[str, Any], *, now_ns: int
    ) -> Decision:
        """`asked` has no price yet: that comes from the policy, never from the caller."""
        rule = closest(self.policy.tools, call.tool) or ToolRule(irreversible=True)
        owner, *borrowers = closest(self.policy.owners, call.tool) or [task.domain]
        if owner != task.domain:
            if task.domain not in borrowers:
                return Denied.because(
                    f"{call.tool} is another domain's, and is not shared with you"
                )
            asked = replace(asked, lender=owner)
        if done := self.done.get(asked.key or ""):
            return _repeat(*done[:2], "committed", asked)
        first = self.by_key.get(asked.key or "") or self.open.get(call.call)
        same = first and first.terms.fingerprint == asked.fingerprint
        doubted = first and same and first.state == "in_doubt"
        if first and not _lapsed(first, now_ns) and not (doubted and rule.idempotent):
            return _repeat(first.record.call, first.terms.fingerprint, first.state, asked)
        if self.risk.closed(asked.limits):
            return gone(task.id)

        hold, case = self.holds.find(asked.fingerprint, now_ns), call.case
        if hold and hold.terms.lender != asked.lender and hold.approved is not False:
            hold = None  # The tool has changed hands, and the word is now other approvers' to give.
        agent = self.policy.agents.get(task.agent)
        observed = bool(agent and agent.observe and not asked.lender)
        lenient = observed or case.appealed or bool(hold and "appeal" in hold.terms.concerns)
        if isinstance(quote := price(call.tool, rule, args, lenient=lenient), Refusal):
            return quote
        risk, concerns = quote
        if rule.public and CONFIDENTIAL in task.labels:
            if not lenient:
                return Denied.because(f"{call.tool} refused: {WHY['confidential']}")
            concerns.append("confidential")
        if doubted:
            return asked  # It is charged and approved already.
        concerns += ["provenance"] * case.untraced + ["appeal"] * case.appealed
        concerns += ["restored"] * (self.restored and not case.free)

        room = self.risk.tightest(asked.limits, now_ns)
        if room and risk > room[0] and not case.appealed:
            why = self.risk.shortfall(asked.limits, *room)
            what = f"{call.tool} of {show(risk, 'risk')}"
            return OverBudget.because(f"{what} refused: {why}; see hkos budget")
        # An approval is of what the approver was shown. A higher price or a new ban needs another.
        shown = hold and risk <= hold.terms.risk and BANS & {*concerns} <= {*hold.terms.concerns}
        if hold and hold.approved and shown and not case.appealed:
            return replace(asked, risk=risk, concerns=concerns, approval=hold.record.call)
        stands = hold and (hold.approved is False or (hold.approved is None and concerns))
        if hold and stands and (not case.appealed or "appeal" in hold.terms.concerns):
            return hold.refusal()
        if not concerns or (observed and not {"appeal", "restored"} & {*concerns}):
            return replace(asked, risk=risk, concerns=concerns)
        expires_ns = now_ns + self.policy.hold_ns
        terms = asked.limits, asked.fingerprint, concerns, expires_ns, asked.lender
        held = ev.Held(call.tool, risk, *terms)
        return self.holds.decide_hold(task.agent, held, now_ns)

    def decide_dispatch(self, call: str, task: Task, fingerprint: str) -> ev.Dispatched | Refusal:
        effect = self.open.get(call)
        permit = effect and (effect.state, effect.record.task, effect.terms.fingerprint)
        if permit != ("reserved", task.id, fingerprint):
            return Unavailable.because("the permit is used or lost, and nothing ran; call again")
        return ev.Dispatched()

    def decide_settle(self, call: str, outcome: ev.Outcome) -> ev.Settled | None:
        effect = self.open.get(call)
        if effect is None:
            return None
        if effect.state == "reserved":
            return ev.Settled("not_applied")
        return ev.Settled(outcome if outcome in NEXT["dispatched"] else "in_doubt")

    def decide_pin(self, tool: str, digest: str) -> ev.Pinned | ev.Suspended | None:
        if digest in (self.pinned.get(tool), self.suspended.get(tool)):
            return None
        return (ev.Suspended if tool in self.pinned else ev.Pinned)(tool, digest)

    def decide_lease(self, call: Lease, limits: Limits, *, now_ns: int) -> tuple[ev.Leased, Grant]:
        """Never refuses: it grants what there is, and says which level is tightest."""
        unused = (self.leases[call.task][1].held if call.task in self.leases else 0) - call.used
        if self.tokens.closed(limits):
            held = max(0, min(unused, call.want))
            return ev.Leased(limits, call.used, held), Grant(held, "", "its task has ended")
        if (room := self.tokens.tightest(limits, now_ns)) is None:
            return ev.Leased(limits, call.used, call.want), Grant(call.want)
        most = max(0, room[0] + unused)
        held = min(most, call.want, call.need + max(0, most - call.need) // SPARE_SHARE)
        why = self.tokens.shortfall(limits, most, room[1])
        return ev.Leased(limits, call.used, held), Grant(held, room[1], why)

    def apply(self, record: ev.Record) -> None:
        if type(record.event) in IGNORED:
            return
        self.holds.apply(record)
        match record.event:
            case ev.Booted(policy=policy) | ev.Reloaded(policy=policy):
                self.policy = policy
            case ev.Reserved() as terms:
                first = self.by_key.get(terms.key or "")
                again = not first or first.state == "in_doubt" or _lapsed(first, record.at_ns)
                invariant(again and terms.key not in self.done, "at most once")
                redone = self.doubts.pop(first.record.call if first else "", None)
                self.risk.reserve(terms.limits, terms.risk, record.at_ns)
                self.open[record.call] = Effect(record, terms, redone=redone)
                if terms.key:
                    self.by_key[terms.key] = self.open[record.call]
            case ev.Dispatched():
                self._advance(record.call, "dispatched")
            case ev.Settled(outcome=outcome):
                self._settle(self._advance(record.call, outcome), record)
            case ev.Resolved(applied=applied):
                self._resolve(self.doubts.pop(record.call), applied, record)
            case ev.Delivered(key=key):
                del self.by_key[key]
            case ev.Granted(level=level, unit=unit, amount=amount):
                budgets = self.risk if unit == "risk" else self.tokens
                budgets.grants[level].spend(amount, record.at_ns)
            case ev.Leased() as lease:
                self._renew(record, lease)
            case ev.Pinned(tool=tool, digest=digest):
                self.pinned[tool] = digest
                self.suspended.pop(tool, None)
            case ev.Suspended(tool=tool, digest=digest):
                self.suspended[tool] = digest
            case ev.Recovered() | ev.Reconciled():
                self.restored = isinstance(record.event, ev.Recovered)
            case ev.TaskStarted(task=task):
                for budgets in (self.risk, self.tokens):
                    if f"task {task.id}" in task.limits[budgets.unit]:
                        budgets.accounts.setdefault(f"task {task.id}", Account())
            case ev.TaskEnded(tasks=tasks) | ev.KeyRevoked(tasks=tasks):
                for level in (f"task {id}" for id in tasks):
                    self.risk.accounts.pop(level, None)
                    self.tokens.accounts.pop(level, None)

    def _advance(self, call: str, state: str) -> Effect:
        invariant(call in self.open and state in NEXT[self.open[call].state], "permit")
        self.open[call].state = state
        return self.open[call]

    def _settle(self, effect: Effect, record: ev.Record) -> None:
        terms, applied = effect.terms, effect.state != "not_applied"
        spent = terms.risk if applied else 0
        self.risk.settle(terms.limits, reserved=terms.risk, spent=spent, at_ns=record.at_ns)
        del self.open[record.call]
        if effect.redone and effect.state != "committed":
            self.doubts[effect.redone.record.call] = self.by_key[terms.key or ""] = effect.redone
        elif effect.state == "in_doubt":
            self.doubts[record.call] = effect
        self._close(effect, record)

    def _resolve(self, effect: Effect, applied: bool, record: ev.Record) -> None:
        effect.state = "committed" if applied else "not_applied"
        if not applied:
            self.risk.refund(effect.terms.limits, effect.terms.risk, effect.ended_ns)
        self._close(effect, record)

    def _close(self, effect: Effect, record: ev.Record) -> None:
        effect.result, effect.ended_ns = record.sealed.get("result", [""])[0], record.at_ns
        if self.by_key.get(key := effect.terms.key or "") is effect and effect.state != "in_doubt":
            if effect.state == "committed" and not effect.terms.joins:
                self.done[key] = effect.record.call, effect.terms.fingerprint, effect.result
            if effect.state == "not_applied" or key in self.done:
                del self.by_key[key]

    def _renew(self, record: ev.Record, lease: ev.Leased) -> None:
        _, old = self.leases.pop(record.task, (record, ev.Leased(lease.limits, 0, 0)))
        kept = max(0, min(old.held - lease.used, lease.held))
        self.tokens.settle(
            old.limits, reserved=old.held - kept, spent=lease.used, at_ns=record.at_ns
        )
        if lease.held:
            self.tokens.reserve(lease.limits, lease.held - kept, record.at_ns)
            self.leases[record.task] = record, lease


def _lapsed(first: Effect, now_ns: int) -> bool:
    return first.terms.joins and first.state == "committed" and now_ns > first.ended_ns + JOIN_NS


def _repeat(id: str, fingerprint: str, state: str, asked: ev.Reserved) -> ev.Repeated | Refusal:
    if fingerprint != asked.fingerprint:
        return Invalid.because(f"this key was used for another call (effect {id}); use a new key")
    if state == "committed":
        return ev.Repeated(id)
    if state == "in_doubt":
        return InDoubt.because(f"effect {id} is in doubt and is not rerun; see hkos effects", id)
    return Unavailable.because(f"effect {id} is still running; call again with the same key", id)
