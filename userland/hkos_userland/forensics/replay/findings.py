"""What a replay reports, in the operator's units."""

from typing import Any, Literal

from msgspec import Struct, json

from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.abi.policy import SCALE
from hkos_tcb.holds import WHY
from hkos_userland.forensics import trial
from hkos_userland.forensics.replay.calls import Call, Ruling

Kind = Literal["allowed", "held", "refused"]

_RULES = {
    "its rule deny_if": "deny_if",
    "no right to call": "tools",
    "no right to infer": "models",
    "no right to": "memory",
    "cannot pass on": "narrowing",
    "is not shared": "shares",
    "confidential content": "confidential",
    "a listed host": "hosts",
    "time budget": "time_budget",
    "context budget": "context_budget",
    "tokens is refused": "token_budget",
    "see hkos budget": "risk_budget",
    "an operator denied": "operator",
    "cannot judge": "rule_fails",
    "is priced at": "risk",
    "has no agent": "agents",
}
"""A refusal is a sentence. These name its rule, for people: nothing is decided by them."""


class Verdict(Struct, frozen=True):
    verdict: Kind
    reason: str
    rules: list[str]
    """What stopped it, or would have but for an approval or observe mode."""
    price: float | None


class Subject(Struct, frozen=True, kw_only=True):
    """A recorded call."""

    record: int
    at_ns: int
    call: str
    task: str
    agent: str
    action: str
    target: str
    args: Any


def subject(call: Call) -> dict[str, Any]:
    """The fields of a `Subject`."""
    record = call.record
    who = {"at_ns": record.at_ns, "call": record.call, "task": record.task, "agent": record.agent}
    what = {"action": call.action, "target": call.target}
    return {"record": call.seq, **who, **what, "args": call.args and json.decode(call.args)}


def kind(ruling: Ruling) -> Kind:
    if isinstance(ruling, Refusal):
        return "held" if ruling.code == "ApprovalPending" else "refused"
    return "held" if isinstance(ruling, ev.Held) else "allowed"


def verdict(ruling: Ruling) -> Verdict:
    reason, rules, price = trial.verdict(ruling).reason, [], None
    match ruling:
        case ev.Reserved() | ev.Held():
            rules, price = ruling.concerns, ruling.risk / SCALE
        case ev.Repeated(effect=effect):
            reason = f"it repeats {effect}, and is given that result"
        case Refusal(code="ApprovalPending"):
            rules = [concern for concern, words in WHY.items() if words in reason]
            reason = "the same call is waiting for approval"
        case Refusal():
            rules = [rule for words, rule in _RULES.items() if words in reason][:1]
    return Verdict(kind(ruling), reason, rules, price)
