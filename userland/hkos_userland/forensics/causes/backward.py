"""From a record to its causes."""

from collections import deque
from collections.abc import Iterator

from msgspec import convert
from msgspec.structs import replace

from hkos.abi.origins import Origin
from hkos_userland.forensics.causes.authority import authority
from hkos_userland.forensics.causes.content import Content, Value, arguments
from hkos_userland.forensics.causes.graph import SOURCES, Graph, Link, Trail
from hkos_userland.forensics.causes.inquiry import Inquiry
from hkos_userland.forensics.causes.moments import INPUTS, Moment, part
from hkos_userland.forensics.causes.story import FOREIGN, RESULT
from hkos_userland.forensics.causes.subjects import subject
from hkos_userland.forensics.causes.suppliers import Suppliers, Supply
from hkos_userland.forensics.view import View

AHEAD = 500
"""Later records of a tree are read too, since a cause's record may follow its effect's."""
MAX_ARGUMENTS, MAX_PARTS = 200, 8
MAX_INPUTS, MAX_WRITERS = 20, 50
"""Of what was merely read: the latest inputs of each task, and how many tasks are gone into."""


def why(view: View, name: str) -> Graph:
    """`name` is a record's number, a call id or a step's id. Raises Invalid if it is none."""
    inquiry = Inquiry(view, AHEAD)
    suppliers, effect = Suppliers(inquiry), subject(inquiry, name, forward=False)
    inquiry.add(effect)
    if held := suppliers.hold(effect):
        draw(inquiry, held)
    values = _values(effect)
    if len(values) > MAX_ARGUMENTS:
        inquiry.note(f"Only {MAX_ARGUMENTS} of its {len(values)} values were followed.")
    recorded = part(inquiry.log, effect.record, "origins")
    origins = convert(recorded, list[Origin]) if isinstance(recorded, list) else []
    trails: list[Trail] = []
    for argument, value in values[:MAX_ARGUMENTS]:
        origin = next((each for each in origins if each.argument == argument), None)
        trails += _trails(inquiry, suppliers, effect, Trail(effect.id, argument, value, [], origin))
    _expose(inquiry, suppliers, effect)
    right = authority(inquiry.log, effect)
    links, notes = [*inquiry.links.values()], [*inquiry.notes]
    return Graph(effect.id, False, inquiry.steps(), links, trails, right, notes=notes)


def draw(inquiry: Inquiry, supply: Supply) -> Supply:
    inquiry.join(supply.cause, supply.effect, supply.link)
    for rival in supply.rivals:
        inquiry.add(rival)
    return supply


def _trails(inquiry: Inquiry, suppliers: Suppliers, effect: Moment, of: Trail) -> Iterator[Trail]:
    """A value's own and, if it was composed, those of its parts that were not."""
    way = suppliers.trail(effect, of.value)
    end = way[-1].cause if way else effect
    hops = [draw(inquiry, supply).hop(of.value) for supply in way]
    yield replace(of, hops=hops, dark=_dark(inquiry, end))
    if end.kind not in SOURCES and isinstance(of.value, str):
        for mark in [m for m in Content(of.value).marks if m != of.value][:MAX_PARTS]:
            if (way := suppliers.trail(effect, mark)) and way[-1].cause.kind in SOURCES:
                hops = [draw(inquiry, supply).hop(mark) for supply in way]
                yield Trail(effect.id, of.argument, mark, hops, whole=False)


def _dark(inquiry: Inquiry, end: Moment) -> bool:
    if end.gone or not end.record.task:
        return True
    if end.kind in ("result", "goal") or end.name.startswith(RESULT):
        return False
    story = inquiry.story(end)
    if end.kind == "reply":
        return any(each.gone for each in story.prompt(end))
    return story.cut_behind or story.headless or any(each.gone for each in story.before(end))


def _values(moment: Moment) -> list[tuple[str, Value]]:
    if moment.kind in ("reply", "message"):
        return [("text", mark) for mark in moment.content.marks]
    return [] if moment.gone else arguments(moment.payload)


def _expose(inquiry: Inquiry, suppliers: Suppliers, effect: Moment) -> None:
    """An input can steer a model without lending it one value, so the others are listed too."""
    behind = suppliers.asker(effect) or suppliers.store(effect)
    first = draw(inquiry, behind).cause if behind else effect
    stores = (m for m in inquiry.moments.values() if m.kind in ("write", "checkpoint"))
    waiting, done = deque([first, *stores]), set[str]()
    while waiting:
        if (output := waiting.popleft()).id in done or not output.record.task:
            continue
        if len(done) == MAX_WRITERS:
            return inquiry.note(f"What else was read is given for only {MAX_WRITERS} steps.")
        done.add(output.id)
        inputs = sorted(_inputs(inquiry, suppliers, output), key=lambda each: each.order)
        if len(inputs) > MAX_INPUTS:
            inquiry.note(f"Only the last {MAX_INPUTS} inputs before record {output.seq} are given.")
        for each in inputs[-MAX_INPUTS:]:
            inquiry.join(each, output, Link(each.id, output.id, "exposed", "recorded"))
            if stored := suppliers.store(each):
                waiting.append(draw(inquiry, stored).cause)
    return None


def _inputs(inquiry: Inquiry, suppliers: Suppliers, output: Moment) -> Iterator[Moment]:
    story = inquiry.story(output)
    earlier = story.before(output)
    yield from (each for each in earlier if each.kind in (*INPUTS, "connection"))
    if reply := next((each for each in (output, *earlier) if each.kind == "reply"), None):
        results = [m for m in story.prompt(reply) if m.name.startswith((RESULT, FOREIGN)) or m.gone]
        for message in dict.fromkeys(results[-MAX_INPUTS - 1 :]):
            # One that the kernel saw arrive is listed as that.
            supply = next((suppliers.of(message, v) for v in message.content.values[:1]), None)
            if not supply:
                yield message
            elif supply.cause not in earlier:
                yield supply.cause
