"""Tries a call on the core's own state machines, in memory. No kernel hears of it."""

from typing import Any, Literal

from msgspec import Struct, json

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.abi.policy import Policy
from hkos.abi.tasks import Rights, Task, check
from hkos_tcb.capabilities import digest
from hkos_userland.forensics.pending import reason
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.state import State

TRIAL = "(new)"


class Verdict(Struct, frozen=True):
    verdict: Literal["allowed", "held", "refused"]
    reason: str


def new_task(state: State, policy: Policy, agent: str, now_ns: int) -> Task:
    """Puts `state` under `policy`, and gives the task that `agent` would get there."""
    state.apply(ev.Record(now_ns, ev.Reloaded(policy)))
    state.apply(ev.Record(now_ns, ev.KeyCreated(TRIAL, agent, digest(TRIAL))))
    start = core.Start(TRIAL, TRIAL, None, b"")
    started = state.capabilities.decide_start(start, TRIAL, 0, now_ns=now_ns)
    if isinstance(started, Refusal):
        raise started.error()
    return started.task


def fingerprint(
    state: State, reader: Reader, agent: str, tool: str, args: bytes, now_ns: int
) -> str:
    """That of a hold on this very call, if there is one. Only the core has the key to make it."""
    for hold in state.admission.holds.live(now_ns).values():
        if (hold.record.agent, hold.terms.tool) == (agent, tool):
            held = reader.payloads(hold.record)["args"]
            if json.encode(held, order="sorted") == args:
                return hold.terms.fingerprint
    return TRIAL


def right(task: Task, tool: str, now_ns: int) -> Verdict:
    why = check(task, Rights(task.capabilities), ("call", tool), now_ns=now_ns)
    return verdict(why) if why else Verdict("allowed", "the agent has the right")


def admit(
    state: State, task: Task, call: core.Reserve, args: dict[str, Any], mark: str, now_ns: int
) -> Verdict:
    asked = ev.Reserved(call.tool, 0, task.limits["risk"], mark)
    return verdict(state.admission.decide_reserve(call, asked, task, args, now_ns=now_ns))


def verdict(decision: ev.AnyEvent | Refusal | None) -> Verdict:
    match decision:
        case Refusal(code=code, message=message):
            return Verdict("held" if code == "ApprovalPending" else "refused", message)
        case ev.Held(concerns=concerns):
            return Verdict("held", reason(concerns))
        case ev.Reserved(approval=approval) if approval:
            return Verdict("allowed", f"an operator approved it as {approval}")
        case ev.Reserved(concerns=concerns) if concerns:
            return Verdict("allowed", f"only by OBSERVE MODE: {reason(concerns)}")
    return Verdict("allowed", "no rule or budget stops it")
