"""What waits for an operator: calls that are held, and effects that are in doubt."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from hkos.abi.origins import Origin
from hkos.abi.policy import SCALE
from hkos_tcb.admission import Effect
from hkos_tcb.holds import WHY, Hold
from hkos_userland.forensics.source import Missing, Source
from hkos_userland.forensics.state import State


class Approval(Struct, frozen=True):
    id: str
    state: Literal["waiting", "approved", "denied"]
    agent: str
    task: str
    domain: str
    lender: str | None
    """The other domain whose tool this is, and whose approvers decide."""
    tool: str
    args: Any
    reason: str
    concerns: list[str]
    price: float
    left: float | None
    """What the tightest level has now. None if no level has a limit."""
    level: str | None
    held_ns: int
    expires_ns: int
    origins: list[Origin]
    appeal: str | None


class Doubt(Struct, frozen=True):
    id: str
    agent: str
    task: str
    domain: str
    lender: str | None
    tool: str
    args: Any
    price: float
    since_ns: int
    cause: Any


def reason(concerns: list[str]) -> str:
    return ", and ".join(WHY.get(concern, concern) for concern in concerns)


def approval(
    hold: Hold, state: State, source: Source, now_ns: int, shown: Callable[[str], bool]
) -> Approval:
    """A level that is not `shown` counts only if the call does not fit it, as the agent is told."""
    record, terms, payloads = hold.record, hold.terms, source.payloads(hold.record)
    limits, short = state.limits_now(record.agent, terms.limits), shortfalls(hold, state, now_ns)
    limits = {level: limit for level, limit in limits.items() if shown(level) or level in short}
    room = state.admission.risk.tightest(limits, now_ns)
    origins = payloads.get("origins", [])
    return Approval(
        id=record.call,
        state="waiting" if hold.approved is None else "approved" if hold.approved else "denied",
        agent=record.agent,
        task=record.task,
        domain=record.domain,
        lender=terms.lender or None,
        tool=terms.tool,
        args=payloads["args"],
        reason=reason(terms.concerns),
        concerns=terms.concerns,
        price=terms.risk / SCALE,
        left=room[0] / SCALE if room else None,
        level=room[1] if room else None,
        held_ns=record.at_ns,
        expires_ns=terms.expires_ns,
        origins=[] if isinstance(origins, Missing) else convert(origins, list[Origin]),
        appeal=payloads.get("appeal"),
    )


def shortfalls(hold: Hold, state: State, now_ns: int) -> dict[str, int]:
    """What each level that cannot pay for this call would have to be granted."""
    budgets, short = state.admission.risk, {}
    for level, limit in state.limits_now(hold.record.agent, hold.terms.limits).items():
        if limit.amount is not None and budgets.left(level, limit, now_ns) < hold.terms.risk:
            # Not from `left`, which stops at zero: a lowered limit may be overspent already.
            owed = budgets.accounts[level].used(limit, now_ns) + hold.terms.risk
            short[level] = owed - limit.amount - budgets.grants[level].used(limit, now_ns)
    return short


def doubt(id: str, effect: Effect, source: Source) -> Doubt:
    record, terms = effect.record, effect.terms
    opened = source.payloads(replace(record, sealed=record.sealed | {"cause": [effect.result]}))
    who = record.agent, record.task, record.domain, terms.lender or None
    what = terms.tool, opened["args"], terms.risk / SCALE
    return Doubt(id, *who, *what, effect.ended_ns, opened["cause"])
