"""The part of each record that is one viewer's to see.

The default is to hide. A record is shown for its domain, or because a rule here names its event.
Some records name no domain, so it looks up whose each thing was at the time.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.policy import Policy
from hkos_userland.forensics.selection import Numbered, Selection
from hkos_userland.forensics.source import Source
from hkos_userland.forensics.viewer import Viewer

LENT_PAYLOADS = ("args", "result", "note")
"""What a lender's own tool received and returned, and what its own approvers wrote."""
REMEMBERED_CALLS = 100_000


class Sieve:
    def __init__(self, source: Source, viewer: Viewer) -> None:
        self._source, self._viewer = source, viewer
        self._levels: list[tuple[int, set[str]]] = []
        """The viewer's agents and domains, from each record on which they changed."""
        self._keys: set[str] = set()
        self._learnt = 0
        """The record up to which those two are known."""
        self._lent: dict[str, bool] = {}

    def sift(self, records: Iterable[Numbered]) -> Iterator[Numbered]:
        for seq, record in records:
            if shown := self._part_of(seq, record):
                yield seq, shown

    def _part_of(self, seq: int, record: ev.Record) -> ev.Record | None:
        if record.domain:
            return record if self._viewer.sees(record.domain) else self._borrowed(seq, record)
        levels = self._levels_at(seq)
        match event := record.event:
            case ev.Booted(policy=policy) | ev.Reloaded(policy=policy):
                return replace(record, event=replace(event, policy=self._viewer.part_of(policy)))
            case ev.Stopped() | ev.Attached() | ev.Rotated() | ev.Retired():
                return record
            case ev.Recovered() | ev.Reconciled():
                return record
            case ev.Erased():
                tasks = [id for id in event.tasks if self._has(seq, id)]
                if (keys := [*filter(self._owns, event.keys)]) or tasks:
                    return replace(record, event=ev.Erased([], tasks, keys), sealed={})
            case ev.Cleared(key=key) if self._owns(key):
                return record
            case ev.KeyCreated(key=key) | ev.KeyRevoked(key=key) if key in self._keys:
                return record
            case ev.Granted(level=level) if level in levels or (
                level.startswith("task ") and self._has(seq, level.removeprefix("task "))
            ):
                return record
        return record if f"agent {record.agent}" in levels else None

    def _borrowed(self, seq: int, record: ev.Record) -> ev.Record | None:
        """A lender sees which domain used its tool and how, but nothing of the caller."""
        match event := record.event:
            case ev.Reserved() | ev.Held() if self._note(record.call, event):
                event = replace(event, limits={})
            case ev.Ruled() | ev.Settled() | ev.Resolved() if self._is_lent(seq, record.call):
                pass
            case _:
                return None
        sealed = {name: parts for name, parts in record.sealed.items() if name in LENT_PAYLOADS}
        return replace(record, event=event, task="", agent="", labels={}, sealed=sealed)

    def _note(self, call: str, terms: ev.Reserved | ev.Held) -> bool:
        if len(self._lent) > REMEMBERED_CALLS:
            self._lent.clear()
        self._lent[call] = self._viewer.sees(terms.lender)
        return self._lent[call]

    def _is_lent(self, seq: int, call: str) -> bool:
        if call not in self._lent:
            for _, record in self._source.records(Selection(last=seq, calls=(call,))):
                if isinstance(record.event, ev.Reserved | ev.Held):
                    self._note(call, record.event)
        return self._lent.get(call, False)

    def _owns(self, key: str) -> bool:
        return self._viewer.sees(key.partition("/")[0])

    def _has(self, seq: int, task: str) -> bool:
        first = next(self._source.records(Selection(last=seq, tasks=(task,))), None)
        return first is not None and self._viewer.sees(first[1].domain)

    def _levels_at(self, seq: int) -> set[str]:
        if not self._levels:
            rights = self._source.state(0).capabilities
            self._adopt(0, rights.policy)
            for key in rights.keys.values():
                self._claim(key)
        if seq > self._learnt:
            kinds = "Booted", "Reloaded", "KeyCreated"
            for at, record in self._source.records(Selection(first=self._learnt + 1, kinds=kinds)):
                self._learnt = at
                match record.event:
                    case ev.Booted(policy=policy) | ev.Reloaded(policy=policy):
                        self._adopt(at, policy)
                    case ev.KeyCreated() as key:
                        self._claim(key)
            self._learnt = max(self._learnt, seq)
        return self._levels[bisect_right(self._levels, seq, key=lambda each: each[0]) - 1][1]

    def _adopt(self, seq: int, policy: Policy) -> None:
        mine = {n: rule for n, rule in policy.agents.items() if self._viewer.sees(rule.domain)}
        levels = {f"agent {name}" for name in mine} | {f"domain {r.domain}" for r in mine.values()}
        self._levels.append((seq, levels))

    def _claim(self, key: ev.KeyCreated) -> None:
        if f"agent {key.agent}" in self._levels[-1][1]:
            self._keys.add(key.key)
