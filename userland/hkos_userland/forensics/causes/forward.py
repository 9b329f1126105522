"""From an input to all that it went on to touch.

Whatever a tree of tasks does after it has had the input is *exposed*, and so is whoever reads what
it then stores. A step is *copied* if a value in it, followed back, passes through the input.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from hkos_userland.forensics.causes.backward import MAX_ARGUMENTS, draw
from hkos_userland.forensics.causes.content import Value, arguments
from hkos_userland.forensics.causes.graph import APPLIED, Graph, Link, Trail
from hkos_userland.forensics.causes.inquiry import POOL_NS, Inquiry
from hkos_userland.forensics.causes.lookups import WRITES, version_of
from hkos_userland.forensics.causes.moments import CALLS, INPUTS, Moment, moments
from hkos_userland.forensics.causes.subjects import subject
from hkos_userland.forensics.causes.suppliers import Suppliers, Supply, asks_for
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View

MAX_STEPS = 20_000
BATCH = 2000
TOOL_CALLS = ("Reserved", "Held", "Refused", "Invoked", "Repeated")


def onward(view: View, name: str) -> Graph:
    """`name` is a record's number, a call id or a step's id. Raises Invalid if it is none."""
    inquiry = Inquiry(view, MAX_STEPS)
    source = subject(inquiry, name, forward=True)
    spread = _Spread(inquiry, source)
    spread.follow()
    if not view.whole:
        inquiry.note("This bundle holds only some tasks. Others may have been touched too.")
    elif not view.viewer.operator:
        inquiry.note("Readers in other domains are not shown. An operator sees them.")
    steps = [
        replace(step, touch="copied" if step.id in spread.copied else "exposed")
        for step in inquiry.steps()
    ]
    steps = [replace(step, touch="") if step.id == source.id else step for step in steps]
    paid = [s for s in steps if s.kind == "effect" and s.outcome in APPLIED and s.touch]
    risk = round(sum(step.risk for step in paid), 6)
    copied = round(sum(step.risk for step in paid if step.touch == "copied"), 6)
    links, notes = [*inquiry.links.values()], [*inquiry.notes]
    return Graph(source.id, True, steps, links, spread.trails, None, risk, copied, notes)


class _Spread:
    def __init__(self, inquiry: Inquiry, source: Moment) -> None:
        self._inquiry, self._log, self._source = inquiry, inquiry.log, source
        self._suppliers = Suppliers(inquiry)
        self._waiting = deque([source])
        self._touched = {source.id}
        self.copied: set[str] = set()
        self.trails: list[Trail] = []

    def follow(self) -> None:
        self._inquiry.add(self._source)
        while self._waiting:
            moment = self._waiting.popleft()
            stores = moment.kind in ("write", "checkpoint")
            for reached, link in self._readers(moment) if stores else self._aftermath(moment):
                if len(self._touched) > MAX_STEPS:
                    self._inquiry.note(f"INCOMPLETE: it stops at {MAX_STEPS} steps.")
                    return
                self._touch(moment, reached, link)
        replies = defaultdict(list)
        for moment in self._inquiry.moments.values():
            if moment.kind == "reply" and not self._log.confined(moment.record.task):
                replies[moment.record.agent].append(moment)
        for agent, said in replies.items():
            for supply in self._calls_at_mcp(agent, said):
                self._touch(supply.cause, supply.effect, supply.link)

    def _touch(self, cause: Moment, moment: Moment, link: Link) -> None:
        if link.kind != "exposed" or moment.id not in self._touched:
            self._inquiry.join(cause, moment, link)
        if moment.id not in self._touched:
            self._touched.add(moment.id)
            self._look_for_copies(moment)
            if moment.kind in (*INPUTS, "message", "write", "checkpoint"):
                self._waiting.append(moment)

    def _aftermath(self, entry: Moment) -> Iterator[tuple[Moment, Link]]:
        """What a tree did once `entry` had come into it."""
        if not entry.record.task:
            return
        story = self._inquiry.story(entry)
        if story.cut_ahead:
            self._inquiry.note(f"INCOMPLETE: task {story.root} went on for longer than is shown.")
        for moment in story.since(entry):
            if moment.kind in INPUTS or moment.id == entry.id:
                continue
            if moment.id in self._touched:  # An earlier entry has been this way.
                break
            if moment.kind == "reply":
                for message in story.prompt(moment):
                    if message.seq == moment.seq and message is not self._source:
                        self._look_for_copies(message)
            yield moment, Link(entry.id, moment.id, "exposed", "recorded")
        if self._log.pooled(entry.record.task):
            yield from self._conversations(entry)

    def _readers(self, store: Moment) -> Iterator[tuple[Moment, Link]]:
        for reader in self._maybe_readers(store):
            supply = self._suppliers.store(reader)
            if supply and supply.cause.id == store.id:
                reader = self._inquiry.settled(reader)
                yield reader, replace(supply.link, effect=reader.id)

    def _maybe_readers(self, store: Moment) -> Iterator[Moment]:
        if store.kind == "checkpoint":
            later = Selection(agent=store.record.agent, kinds=("Restored",), first=store.seq)
            for found in self._log.view.records(later):
                yield from moments(self._log, *found)
            return
        key, records = store.name, self._log.view.records
        versions, last = {version_of(store.record, key)}, None
        if restores := [*records(Selection(key=key, kinds=("Restored",), first=store.seq))]:
            versions |= {version_of(record, key) for _, record in restores}
        elif over := next(records(Selection(key=key, kinds=WRITES, first=store.seq + 1)), None):
            last = over[0] + MAX_STEPS  # A read from the cache is recorded a little late.
        for seq, record in records(Selection(key=key, kinds=("Read",), first=store.seq, last=last)):
            if version_of(record, key) in versions:
                yield from moments(self._log, seq, record)

    def _conversations(self, result: Moment) -> Iterator[tuple[Moment, Link]]:
        """Those that were shown a result from /mcp."""
        for reply in self._inquiry.pool(result, ("Inferred",), later=True):
            reply = self._inquiry.settled(reply)
            for message in self._inquiry.story(reply).prompt(reply):
                values = result.content.values if message.seq == reply.seq else []
                for value in [*filter(message.content.holds, values)][:1]:
                    supply = self._suppliers.of(message, value)
                    if supply and supply.cause.id == result.id:
                        yield message, supply.link

    def _calls_at_mcp(self, agent: str, replies: list[Moment]) -> Iterator[Supply]:
        """Those that one of `replies` asked for. The rest are other conversations'."""
        times = [reply.at_ns for reply in replies]
        span = Selection(since_ns=min(times) - POOL_NS, until_ns=max(times) + POOL_NS)
        records = self._log.view.records(replace(span, agent=agent, kinds=TOOL_CALLS))
        while batch := [*islice(records, BATCH)]:
            self._log.learn_starts(record.task for _, record in batch)
            for found in (each for each in batch if self._log.pooled(each[1].task)):
                call = next(moments(self._log, *found))
                if any(asks_for(reply, call) for reply in replies):
                    supply = self._suppliers.asker(self._inquiry.settled(call))
                    if supply and supply.cause.id in self._touched:
                        yield supply

    def _look_for_copies(self, moment: Moment) -> None:
        source = self._source.content
        if moment.kind in (*CALLS, "write", "connection") and not moment.gone:
            for argument, value in arguments(moment.payload)[:MAX_ARGUMENTS]:
                if source.holds(value) and (way := self._way_back(moment, value)):
                    hops = [supply.hop(value) for supply in way]
                    self.trails.append(Trail(moment.id, argument, value, hops))
        if moment.id not in self.copied:
            any(self._way_back(moment, v) for v in source.marks if moment.content.holds(v))

    def _way_back(self, moment: Moment, value: Value) -> list[Supply]:
        """To the source, if that is where the value came from. All on the way are then copies."""
        way = self._suppliers.trail(moment, value, until=self._source.id)
        if not way or way[-1].cause.id != self._source.id:
            return []
        way = [draw(self._inquiry, supply._replace(rivals=())) for supply in way]
        self.copied |= {supply.effect.id for supply in way}
        return way
