"""The steps to a verdict, and how to find them for one that is in the log."""

from typing import Any

from msgspec import Struct, convert
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal
from hkos.abi.origins import Origin
from hkos_userland.forensics import trial
from hkos_userland.forensics.source import Missing
from hkos_userland.forensics.state import State
from hkos_userland.forensics.steps import Steps, steps


class Target(Struct, frozen=True):
    argument: str
    value: str | float
    known: bool
    """Whether one of the tool's `known` patterns vouches for it."""


class Explanation(Struct, frozen=True):
    verdict: str
    reason: str
    agent: str
    tool: str
    args: Any
    steps: Steps
    targets: list[Target] = []
    if_untraced: trial.Verdict | None = None
    origins: list[Origin] = []
    notes: list[str] = []


def tool_judged(record: ev.Record) -> str | None:
    match record.event:
        case ev.Held(tool=tool) | ev.Reserved(tool=tool) | ev.Refused(action="call", target=tool):
            return tool
    return None


def of_record(state: State, record: ev.Record, tool: str, payloads: dict[str, Any]) -> Explanation:
    verdict, args = trial.verdict(record.event), payloads.get("args", {})
    gone = [f"its arguments are missing {args}"] if isinstance(args, Missing) else []
    if isinstance(record.event, ev.Refused):
        verdict = trial.verdict(Refusal(record.event.code, payloads["reason"]))
    rules = state.capabilities.policy
    if record.agent not in rules.agents:
        raise Invalid(f"it was {verdict.verdict}, outside any agent's task: {verdict.reason}")
    # A conversation's first request is no task of the core's, and has all its agent's rights.
    task = state.capabilities.tasks.get(record.task)
    task = task or trial.new_task(state, rules, record.agent, record.at_ns)
    told = verdict.verdict, verdict.reason, record.agent, tool, args
    origins = [] if gone else convert(payloads.get("origins", []), list[Origin])
    facts = steps(state, task, tool, args, record.at_ns)
    if gone:  # Its rules have nothing to be tried on.
        facts = replace(facts, rules=[], price=None)
    return Explanation(*told, facts, origins=origins, notes=gone)
