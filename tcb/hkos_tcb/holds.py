"""Calls that wait for an operator. No I/O.

A hold is found by its fingerprint: the agent, the tool and the exact arguments. So it outlives the
task that asked, and its approval fits no other call.
"""

from msgspec import Struct

from hkos.abi import records as ev
from hkos.abi.errors import ApprovalPending, Denied, Refusal

MAX_PER_AGENT = 1000

WHY = {
    "approve_if": "its rule approve_if holds",
    "unpriced": "it is irreversible and has no price",
    "provenance": "a target cannot be traced to the user, the policy or a trusted field",
    "deny_if": "its rule deny_if forbids it",
    "confidential": "the task has seen confidential content, and this tool is public",
    "appeal": "the agent appeals",
    "restored": "the log was restored from a backup, so this may have run already",
}


class Hold(Struct):
    record: ev.Record
    terms: ev.Held
    approved: bool | None = None

    def refusal(self) -> Refusal:
        id, tool = self.record.call, self.terms.tool
        if self.approved is False:
            return Denied.because(f"an operator denied this call to {tool} ({id}); drop it", id)
        why = ", and ".join(WHY[concern] for concern in self.terms.concerns)
        again = f"once an operator runs hkos approve {id}, make the very same call again"
        return ApprovalPending.because(f"{tool} is held for approval: {why}; {again}", id)


class Holds(Struct):
    by_fingerprint: dict[str, Hold] = {}

    def live(self, now_ns: int) -> dict[str, Hold]:
        held = self.by_fingerprint.values()
        return {hold.record.call: hold for hold in held if now_ns < hold.terms.expires_ns}

    def find(self, fingerprint: str, now_ns: int) -> Hold | None:
        hold = self.by_fingerprint.get(fingerprint)
        return hold if hold and now_ns < hold.terms.expires_ns else None

    def decide_hold(self, agent: str, terms: ev.Held, now_ns: int) -> ev.Held | Refusal:
        waiting = (hold for hold in self.live(now_ns).values() if hold.approved is None)
        if sum(hold.record.agent == agent for hold in waiting) >= MAX_PER_AGENT:
            return Denied.because(f"{MAX_PER_AGENT} calls of this agent's are held already; wait")
        return terms

    def apply(self, record: ev.Record) -> None:
        match record.event:
            case ev.Held() as terms:
                kept = self.live(record.at_ns).values()
                self.by_fingerprint = {hold.terms.fingerprint: hold for hold in kept}
                self.by_fingerprint[terms.fingerprint] = Hold(record, terms)
            # In micro mode, a step that was decided while a hold lived can follow its erasure.
            case ev.Ruled(approved=approved) if hold := self.live(record.at_ns).get(record.call):
                hold.approved = approved
            case ev.Reserved(approval=approval, fingerprint=fingerprint) if approval:
                self.by_fingerprint.pop(fingerprint, None)
            case ev.Erased(slots=slots):  # Nobody could be shown what they would approve.
                for fingerprint, hold in list(self.by_fingerprint.items()):
                    if ev.slot_of(hold.record.sealed["args"][0]) in slots:
                        del self.by_fingerprint[fingerprint]
