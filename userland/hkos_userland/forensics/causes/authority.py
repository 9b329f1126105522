"""By what right a call was made: its capabilities, the rule as it then stood, and who ruled."""

from collections.abc import Iterator

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.abi.policy import Right
from hkos.abi.tasks import Rights
from hkos_userland.forensics import explanation
from hkos_userland.forensics.causes.content import text_of
from hkos_userland.forensics.causes.graph import Authority, Grant, Ruling
from hkos_userland.forensics.causes.lookups import Lookups
from hkos_userland.forensics.causes.moments import CALLS, Moment, part
from hkos_userland.forensics.selection import Numbered, Selection
from hkos_userland.forensics.state import State

_RIGHTS: dict[str, Right] = {"read": "read", "write": "write", "reply": "infer", "infer": "infer"}
_RIGHTS |= dict.fromkeys(CALLS, "call")
"""By the kind of a moment, or the action that was refused."""


def authority(log: Lookups, moment: Moment) -> Authority | None:
    event = moment.record.event
    right = _RIGHTS.get(event.action if isinstance(event, ev.Refused) else moment.kind)
    refusal = text_of(part(log, moment.record, "reason") or "") if moment.kind == "refusal" else ""
    if not ((right or refusal) and moment.record.task):
        return None
    task = log.task(moment.record.task)
    policy = next(log.back(Selection(kinds=("Booted", "Reloaded")), moment.seq), None)
    return Authority(
        grants=[*_grants(log, moment, right)] if right else [],
        key=task.key if task else "",
        policy=policy[0] if policy else None,
        explanation=_explanation(log, moment, policy),
        rulings=[*_rulings(log, moment.record)],
        refusal=refusal,
    )


def _grants(log: Lookups, moment: Moment, right: Right) -> Iterator[Grant]:
    lineage = log.lineage(moment.record.task)
    revocations = Selection(tasks=tuple(lineage), kinds=("Revoked",), last=moment.seq)
    revoked = {
        id: seq
        for seq, record in log.view.records(revocations)
        for id in getattr(record.event, "capabilities", ())
    }
    wanted = None
    for id in reversed(lineage):
        if not ((task := log.task(id)) and (start := log.start(id))):
            return
        held = [each for each in task.capabilities if wanted in (None, each.id)]
        live = [each for each in held if each.id not in revoked]
        found = Rights(live).find(right, moment.name) or Rights(held).find(right, moment.name)
        if not found:
            return
        yield Grant(found.id, found.resource, id, start[0], start[1].uid, revoked.get(found.id))
        wanted = found.parent


def _explanation(
    log: Lookups, moment: Moment, policy: Numbered | None
) -> explanation.Explanation | None:
    """From the policy's record alone, where it is at hand: budgets would need the whole log."""
    record = moment.record
    if not (tool := explanation.tool_judged(record)):
        return None
    try:
        if policy:
            found = explanation.of_record(State([policy]), record, tool, log.view.payloads(record))
            return replace(found, steps=replace(found.steps, budgets=[]))
        return log.view.explanation(str(moment.seq))
    except Invalid:  # Its agent had left the policy.
        return None


def _rulings(log: Lookups, record: ev.Record) -> Iterator[Ruling]:
    hold = getattr(record.event, "approval", "") or record.call
    for seq, ruled in log.of_call(hold, ev.Ruled):
        assert isinstance(ruled.event, ev.Ruled)
        note = text_of(part(log, ruled, "note") or "")
        yield Ruling(hold, seq, ruled.at_ns, ruled.event.approved, ruled.uid, note)
