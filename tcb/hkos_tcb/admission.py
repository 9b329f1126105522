"""Admission of irreversible effects, and leases of tokens. No I/O.

An effect is `reserved`, then `dispatched`, then `committed`, `not_applied` or `in_doubt`. Its
risk is held from the first step, and is given back only if it was not applied.
"""

from typing import Any

from msgspec import Struct

from hkos.abi import records as ev
from hkos.abi.core import Grant, Lease
from hkos.abi.errors import InDoubt, Invalid, OverBudget, Refusal, Unavailable
from hkos.abi.policy import Limits, Policy, ToolRule, closest, show
from hkos.abi.tasks import Task, gone
from hkos_tcb.budgets import Account, Budgets
from hkos_tcb.invariant import invariant
from hkos_tcb.pricing import price

NEXT = {
    "reserved": ("dispatched", "not_applied", "released"),
    "dispatched": ("committed", "not_applied", "in_doubt"),
}

SPARE_SHARE = 16
"""A lease takes at most this part of what is left beyond its need, since a crash forfeits it."""


class Effect(Struct):
    record: ev.Record
    terms: ev.Reserved
    state: str = "reserved"
    result: str = ""


class Admission:
    def __init__(self) -> None:
        self.policy = Policy()
        self.risk, self.tokens = Budgets("risk"), Budgets("tokens")
        self.open: dict[str, Effect] = {}
        self.by_key: dict[str, Effect] = {}
        self.leases: dict[str, tuple[ev.Record, ev.Leased]] = {}
        self.pinned: dict[str, str] = {}
        self.suspended: dict[str, str] = {}

    def price(self, tool: str, args: dict[str, Any]) -> int | Refusal:
        return price(tool, closest(self.policy.tools, tool) or ToolRule(irreversible=True), args)

    def decide_reserve(
        self, call: str, asked: ev.Reserved, args: dict[str, Any], *, now_ns: int
    ) -> ev.Reserved | ev.Repeated | Refusal:
        """`asked` has no price yet: that comes from the policy, never from the caller."""
        if first := self.by_key.get(asked.key or "") or self.open.get(call):
            return _repeat(first, asked)
        if self.risk.closed(asked.limits):
            return gone("that made this call")
        if isinstance(risk := self.price(asked.tool, args), Refusal):
            return risk
        room = self.risk.tightest(asked.limits, now_ns)
        if room and risk > room[0]:
            why = self.risk.shortfall(asked.limits, *room)
            return OverBudget.because(
                f"{asked.tool} of {show(risk, 'risk')} refused: {why}; see hkos budget"
            )
        return ev.Reserved(asked.tool, risk, asked.limits, asked.fingerprint, asked.key)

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
        match record.event:
            case ev.Booted(policy=policy):
                self.policy = policy
            case ev.Reserved() as terms:
                invariant(terms.key not in self.by_key, "at most once")
                self.risk.reserve(terms.limits, terms.risk, record.at_ns)
                self.open[record.call] = Effect(record, terms)
                if terms.key:
                    self.by_key[terms.key] = self.open[record.call]
            case ev.Dispatched():
                self._advance(record.call, "dispatched")
            case ev.Settled(outcome=outcome):
                self._settle(self._advance(record.call, outcome), record)
            case ev.Leased() as lease:
                self._renew(record, lease)
            case ev.Pinned(tool=tool, digest=digest):
                self.pinned[tool] = digest
                self.suspended.pop(tool, None)
            case ev.Suspended(tool=tool, digest=digest):
                self.suspended[tool] = digest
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
        effect.result = record.sealed.get("result", [""])[0]
        del self.open[record.call]
        if terms.key and not applied:
            del self.by_key[terms.key]

    def _renew(self, record: ev.Record, lease: ev.Leased) -> None:
        _, old = self.leases.pop(record.task, (record, ev.Leased(lease.limits, 0, 0)))
        kept = max(0, min(old.held - lease.used, lease.held))
        self.tokens.settle(
            old.limits, reserved=old.held - kept, spent=lease.used, at_ns=record.at_ns
        )
        if lease.held:
            self.tokens.reserve(lease.limits, lease.held - kept, record.at_ns)
            self.leases[record.task] = record, lease


def _repeat(first: Effect, asked: ev.Reserved) -> ev.Repeated | Refusal:
    id = first.record.call
    if first.terms.fingerprint != asked.fingerprint:
        return Invalid.because(f"this key was used for another call (effect {id}); use a new key")
    if first.state == "committed":
        return ev.Repeated(id)
    if first.state == "in_doubt":
        return InDoubt.because(f"effect {id} is in doubt and will not be run again; check it", id)
    return Unavailable.because(f"effect {id} is still running; call again with the same key", id)
