"""What one tree of tasks took in and gave out, in order. One program holds a whole tree."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos_fastpath.provenance import history
from hkos_userland.forensics import family
from hkos_userland.forensics.causes.content import text_of
from hkos_userland.forensics.causes.lookups import Lookups
from hkos_userland.forensics.causes.moments import KINDS, Moment, moments, part, tool_called
from hkos_userland.forensics.prompts import system_prompt
from hkos_userland.forensics.repeats import once
from hkos_userland.forensics.selection import Numbered, Selection, tool_of
from hkos_userland.forensics.source import Gone, Missing

BEHIND = 5000
"""How many of a tree's records are searched, back from the one that is asked about."""

TOOLS = "tool definitions"
RESULT, FOREIGN, MODEL, USER = "result of ", "attachment", "model's turn", "message"
"""Names of messages. A result's goes on with its tool's."""

Said = list[history.Seen | Missing]


class Story:
    def __init__(self, log: Lookups, seq: int, record: ev.Record, ahead: int) -> None:
        """The part of `record`'s tree around it, with up to `ahead` later records."""
        self._log, self._anchor, self._ahead = log, seq, ahead
        self.root = log.lineage(record.task)[0]
        self.cut_behind = self.cut_ahead = False
        start = log.start(self.root)
        self.headless = bool(not start and log.view.retired())
        """Whether its first records may have been retired."""
        whole = Selection(tasks=self._tasks(record, start), kinds=KINDS)
        records = self._around(whole)
        self._last = records[-1][0] if records else seq
        self.moments = sorted(self._moments(records), key=lambda moment: moment.order)
        self._by_id = {moment.id: moment for moment in self.moments}
        self._unread = (moment for moment in self.moments if moment.kind == "reply")
        self._prompts: dict[str, list[Moment]] = {}
        self._messages: dict[history.Seen | Missing, Moment] = {}
        self._turns: dict[int, tuple[Said, history.Waiting]] = {}

    def covers(self, seq: int) -> bool:
        return (seq >= self._anchor or not self.cut_behind) and (
            seq <= max(self._anchor, self._last - self._ahead // 2) or not self.cut_ahead
        )

    def own(self, moment: Moment) -> Moment:
        """The same moment as this story has it. Of a record that was logged twice, the first."""
        twins = (m for m in self.moments if (m.record, m.kind) == (moment.record, moment.kind))
        return self._by_id.get(moment.id) or next(twins, moment)

    def before(self, moment: Moment) -> list[Moment]:
        """Newest first."""
        return self.moments[: self._place(moment)][::-1]

    def since(self, moment: Moment) -> list[Moment]:
        return self.moments[self._place(moment) :]

    def prompt(self, reply: Moment) -> list[Moment]:
        """Its parts. Each belongs to the first prompt that had it, however often it is repeated."""
        while reply.id not in self._prompts:
            earlier = next(self._unread, reply)
            self._prompts[earlier.id] = [
                self._message(earlier, number, seen)
                for number, seen in enumerate(self._said(earlier.record), 1)
            ]
        return self._prompts[reply.id]

    def _place(self, moment: Moment) -> int:
        return bisect_left(self.moments, moment.order, key=lambda each: each.order)

    def _tasks(self, record: ev.Record, start: Numbered | None) -> tuple[str, ...]:
        tasks = set(self._log.lineage(record.task))
        if start:
            starts = family.starts_during(self._log.view, self.root, record.agent)
            tasks |= family.below(self.root, family.started(self._around(starts)))
        return tuple(tasks)

    def _around(self, selection: Selection) -> list[Numbered]:
        onward = replace(selection, first=self._anchor + 1)
        earlier = [*islice(self._log.back(selection, self._anchor), BEHIND + 1)]
        later = [*islice(self._log.view.records(onward), self._ahead + 1)]
        self.cut_behind |= len(earlier) > BEHIND
        self.cut_ahead |= len(later) > self._ahead
        return earlier[::-1] + later

    def _moments(self, records: list[Numbered]) -> Iterator[Moment]:
        answered = {r.call for _, r in records if isinstance(r.event, ev.Inferred)}
        tools = {r.call: tool_of(r.event) for _, r in records if isinstance(r.event, ev.Reserved)}
        # A relayed reply is recorded once it has ended, and so after the calls in it.
        first_call_ns: dict[str, int] = {}
        for _, record in records:
            if "." in record.call:
                first_call_ns.setdefault(record.call.partition(".")[0], record.at_ns)
        for seq, record in once(records):
            if isinstance(record.event, ev.Prompted) and record.call in answered:
                continue
            for moment in moments(self._log, seq, record):
                if moment.kind == "reply":
                    moment.at_ns = min(moment.at_ns, first_call_ns.get(record.call, moment.at_ns))
                elif moment.kind == "result" and not moment.name:
                    moment.name = tools.get(record.call) or tool_called(self._log, record.call)
                yield moment

    def _said(self, record: ev.Record) -> Iterator[history.Seen | Missing]:
        view = self._log.view
        with suppress(Gone):
            if system := system_prompt(record, view.plain):
                yield from history.read_system(system)
        chain = 0
        waiting: history.Waiting = []
        for reference in record.sealed.get("prompt", ()):
            chain = hash((chain, reference))
            if chain not in self._turns:
                waiting = [*waiting]
                try:
                    said: Said = [*history.read_item(view.plain(reference), waiting)]
                except Gone as gone:
                    said = [gone.marker]
                self._turns[chain] = said, waiting
            said, waiting = self._turns[chain]
            yield from said
        if isinstance(tools := part(self._log, record, "tools"), list):
            yield history.Seen("program", text_of(tools))

    def _message(self, reply: Moment, number: int, seen: history.Seen | Missing) -> Moment:
        if seen not in self._messages:
            payload: Any = seen if isinstance(seen, Missing) else seen.text
            id, name = f"{reply.seq}:{number}", _speaker(seen)
            self._messages[seen] = Moment(
                id, "message", name, reply.seq, reply.record, lambda: payload, reply.at_ns
            )
        return self._messages[seen]


def _speaker(seen: history.Seen | Missing) -> str:
    if isinstance(seen, Missing):
        return USER
    names = {"result": RESULT + (seen.name or "a tool"), "foreign": FOREIGN, "program": TOOLS}
    return names.get(seen.kind, MODEL if seen.kind == "model" else USER)
