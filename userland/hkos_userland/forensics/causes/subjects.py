"""From what the operator typed to the moment that is meant."""

import re

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos_userland.forensics.causes.inquiry import Inquiry
from hkos_userland.forensics.causes.moments import Moment, moments
from hkos_userland.forensics.causes.story import RESULT
from hkos_userland.forensics.selection import Numbered, Selection

NUMBERED = re.compile(r"([0-9]{1,18})(?::(args|[0-9]{1,9}))?")


def subject(inquiry: Inquiry, name: str, *, forward: bool) -> Moment:
    """Of a call to a tool, that is what it was asked or, going forward, what it answered."""
    log, number = inquiry.log, NUMBERED.fullmatch(name)
    if not number:
        records = log.of_call(name)
    elif found := log.numbered(int(number[1])):
        records = (
            [found] if _stands_alone(found, forward) else log.of_call(found[1].call) or [found]
        )
    else:
        records = []
    if not records:
        raise Invalid(_unknown(inquiry, name))
    choices = [moment for each in records for moment in moments(log, *each)]
    if not choices:
        event = type(records[0][1].event).__name__
        raise Invalid(
            f"record {name} is {event}, which carries no content; name an effect, a hold, a"
            " refusal, a call, a reply or a write from hkos audit log"
        )
    answer = forward and not name.endswith(":args")
    # A conversation's start shares its call with a reply, and a hold with its effect.
    chosen = inquiry.settled(
        max(choices, key=lambda m: (m.kind != "goal", (m.kind == "result") == answer, m.seq))
    )
    if number and number[2] and number[2] != "args":
        return _message(inquiry, chosen, int(number[2]))
    if answer and isinstance(chosen.record.event, ev.Passed | ev.Reserved):
        return _answer(inquiry, chosen) or chosen
    return chosen


def _stands_alone(found: Numbered, forward: bool) -> bool:
    match found[1].event:
        case ev.Reserved() | ev.Held():
            return not forward
        case ev.TaskStarted() | ev.Refused() | ev.Inferred():
            return True
    return False


def _message(inquiry: Inquiry, reply: Moment, number: int) -> Moment:
    parts = inquiry.story(reply).prompt(reply) if reply.kind == "reply" else []
    if not 1 <= number <= len(parts):
        raise Invalid(f"record {reply.seq} has no prompt with a part {number}; leave that out")
    return parts[number - 1]


def _answer(inquiry: Inquiry, call: Moment) -> Moment | None:
    """What a tool that the agent runs itself returned is known only from the next prompt."""
    story = inquiry.story(call)
    for reply in (each for each in story.since(call) if each.kind == "reply"):
        new = (each for each in story.prompt(reply) if each.seq == reply.seq)
        if answers := [each for each in new if each.name == RESULT + call.name]:
            # A reply may call one tool several times, and results come in the order of the calls.
            inference = call.record.call.partition(".")[0] + "."
            ahead = {
                each.record.call
                for each in story.before(call)
                if each.record.call.startswith(inference)
                and (each.name, each.kind) == (call.name, call.kind)
            }
            return answers[min(len(ahead), len(answers) - 1)]
    return None


def _unknown(inquiry: Inquiry, name: str) -> str:
    view = inquiry.log.view
    if name and any(view.records(Selection(tasks=(name,)))):
        return f"{name} is a task; name one of its records, from hkos audit log --task {name}"
    where = "this bundle" if not view.whole else "the log" if view.viewer.operator else "your view"
    retired = " (its oldest records are retired)" if view.retired() else ""
    return f'{where}{retired} has no record "{name}"; see hkos audit log for its number'
