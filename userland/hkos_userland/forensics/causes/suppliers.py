"""One step back: what gave a value to a moment. Both directions of `why` are built on this."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from msgspec import json

from hkos.abi import records as ev
from hkos_userland.forensics.causes.content import Value, text_of
from hkos_userland.forensics.causes.graph import Hop, Link
from hkos_userland.forensics.causes.inquiry import GONE, Inquiry
from hkos_userland.forensics.causes.moments import CALLS, INPUTS, Moment, moments, saved, written
from hkos_userland.forensics.causes.story import MODEL, RESULT

MAX_RIVALS = 16
"""How many of the moments that hold a value are compared, from the newest."""
MAX_HOPS = 200


class Supply(NamedTuple):
    cause: Moment
    effect: Moment
    link: Link
    rivals: tuple[Moment, ...] = ()

    def hop(self, value: Value) -> Hop:
        return Hop(self.link, self.cause.content.around(value) or "", [r.id for r in self.rivals])


class Suppliers:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._log = inquiry, inquiry.log
        self._askers: dict[str, Supply | None] = {}
        self._supplies: dict[tuple[str, Value], Supply | None] = {}

    def trail(self, moment: Moment, value: Value, until: str = "") -> list[Supply]:
        """Nearest first, as far back as it goes or as the step `until`."""
        way, passed = list[Supply](), {moment.id}
        while moment.id != until and (supply := self.of(moment, value)):
            if supply.cause.id in passed:
                break
            if len(way) == MAX_HOPS:
                self._inquiry.note(f"A value was followed for only {MAX_HOPS} steps.")
                break
            way.append(supply)
            passed.add((moment := supply.cause).id)
        return [s._replace(rivals=tuple(r for r in s.rivals if r.id not in passed)) for s in way]

    def of(self, moment: Moment, value: Value) -> Supply | None:
        if (moment.id, value) not in self._supplies:
            self._supplies[moment.id, value] = self._of(moment, value)
        return self._supplies[moment.id, value]

    def asker(self, call: Moment) -> Supply | None:
        """The reply that asked for a call, or failing that the hold that it was approved as."""
        if call.id not in self._askers:
            asked = call.kind in CALLS and call.record.task
            self._askers[call.id] = (self._asker(call) or self.hold(call)) if asked else None
        return self._askers[call.id]

    def hold(self, effect: Moment) -> Supply | None:
        for found in self._log.of_call(getattr(effect.record.event, "approval", ""), ev.Held):
            held = self._inquiry.settled(next(moments(self._log, *found)))
            return Supply(held, effect, Link(held.id, effect.id, "approved", "recorded"))
        return None

    def store(self, moment: Moment) -> Supply | None:
        """The write that a read got, or the checkpoint that was restored."""
        if moment.kind == "read":
            cause = written(self._log, moment.seq, moment.record, moment.name)
        elif moment.kind == "restore":
            cause = saved(self._log, moment.record, moment.name)
        else:
            return None
        return Supply(cause, moment, Link(cause.id, moment.id, "stored", "recorded"))

    def _of(self, moment: Moment, value: Value) -> Supply | None:
        if not moment.record.task:
            return None
        if known := self.store(moment) or self.asker(moment):
            return known
        story = self._inquiry.story(moment)
        match moment.kind:
            case "reply":
                # As at the gate, the first appearance counts: a later one may be an echo of it.
                holders = self._holders(story.prompt(moment), value)
                rivals = tuple(each for each in holders[1:] if each.name != MODEL)
                for first in holders:
                    link = Link(first.id, moment.id, "prompted", "inferred")
                    return Supply(first, moment, link, rivals)
                return None
            case "result":
                same = (m for m in story.before(moment) if m.record.call == moment.record.call)
                return self._likeliest(moment, self._holders(islice(same, 1), value))
            case "goal" if moment.record.task == story.root:
                return None
        earlier = [m for m in story.before(moment) if m.kind in (*INPUTS, "reply", "goal")]
        if moment.kind == "message":
            return self._likeliest(moment, self._pasted(moment, earlier, value))
        return self._likeliest(moment, self._holders(earlier, value) or self._shown(earlier, value))

    def _pasted(self, message: Moment, earlier: list[Moment], value: Value) -> list[Moment]:
        """What a message may have been made from."""
        if message.name == MODEL:
            replies = (each for each in earlier if each.kind == "reply")
            return self._holders(replies, value) or self._holders(earlier, value)

        def fits(other: Moment) -> bool:
            # The result of a tool that the agent ran itself may share a value with anything.
            ours = other.kind == "result" and message.name.endswith(other.name)
            foreign = message.name.startswith(RESULT) and not ours
            return not foreign or message.content.contains(other.content)

        if found := [*filter(fits, self._holders(earlier, value))]:
            return found
        pool = self._inquiry.pool(message, ("Invoked", "Settled"), later=False)
        results = (each for each in pool if each.kind == "result" and each.at_ns < message.at_ns)
        return [*filter(fits, map(self._inquiry.settled, self._holders(results, value)))]

    def _shown(self, earlier: list[Moment], value: Value) -> list[Moment]:
        """A program also knows what it put in its own prompts, such as its own tools' results."""
        for reply in (each for each in earlier if each.kind == "reply"):
            return self._holders(self._inquiry.story(reply).prompt(reply), value)[:1]
        return []

    def _holders(self, among: Iterable[Moment], value: Value) -> list[Moment]:
        found = []
        for moment in among:
            if moment.gone:
                self._inquiry.note(GONE[moment.gone])
            elif moment.content.holds(value):
                found.append(moment)
                if len(found) == MAX_RIVALS:
                    break
        return found

    def _likeliest(self, moment: Moment, holders: list[Moment]) -> Supply | None:
        """The one that has most in common with it, and of equals the newest."""
        if not holders:
            return None
        best = max(holders, key=lambda each: moment.content.overlap(each.content))
        rivals = tuple(each for each in holders if each is not best and each.kind != "reply")
        return Supply(best, moment, Link(best.id, moment.id, "copied", "inferred"), rivals)

    def _asker(self, call: Moment) -> Supply | None:
        story = self._inquiry.story(call)
        inference, judged, _ = call.record.call.partition(".")
        earlier = story.before(call)
        if judged:
            for reply in (m for m in earlier if m.kind == "reply" and m.record.call == inference):
                return Supply(reply, call, Link(reply.id, call.id, "asked", "recorded"))
            return None
        later: Iterable[Moment] = story.since(call)
        if self._log.pooled(call.record.task):
            earlier = [*self._inquiry.pool(call, ("Inferred",), later=False)]
            later = self._inquiry.pool(call, ("Inferred",), later=True)
        # A client may act on a streamed reply that has not ended, and so is not yet on record.
        under_way = (each for each in later if _began_before(each.record.call, call.record.call))
        for reply in chain(under_way, earlier):
            if reply.kind == "reply" and asks_for(reply, call):
                reply = self._inquiry.settled(reply)
                return Supply(reply, call, Link(reply.id, call.id, "asked", "inferred"))
        return None


def asks_for(reply: Moment, call: Moment) -> bool:
    """A client may know the tool by a longer name."""
    if call.gone or reply.gone or f'{call.name}"' not in text_of(reply.payload):
        return False
    for text in reply.content.texts:
        with suppress(ValueError, RecursionError):
            if json.decode(text) == call.payload:
                return True
    return False


def _began_before(one: str, other: str) -> bool:
    """One gate's call ids have the same start, and then count up."""
    return one[:12] == other[:12] and (len(one), one) < (len(other), other)
