"""The log and the kernel's state, as far as one viewer may see them.

All that is public here is safe to hand to that viewer. Queries get a `View` and nothing else.
"""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Denied, Invalid
from hkos.abi.policy import Limits, Unit
from hkos.abi.tasks import Task
from hkos_tcb.chain import Checkpoint
from hkos_tcb.holds import Hold
from hkos_tcb.ledger import Entry
from hkos_userland.forensics import explanation, pending, suspensions
from hkos_userland.forensics.balances import Balance, balances
from hkos_userland.forensics.selection import ALL, Numbered, Selection
from hkos_userland.forensics.sieve import Sieve
from hkos_userland.forensics.source import Source
from hkos_userland.forensics.state import State
from hkos_userland.forensics.viewer import Viewer

Pending = TypeVar("Pending", pending.Approval, pending.Doubt)

HOST = "host"
"""What is spent at this level is the sum over all teams, so only operators see it."""
NOT_YOURS = "the tool is not your domain's, so any table, rules and price that it has are left out"


class View:
    def __init__(self, source: Source, viewer: Viewer) -> None:
        self._source, self.viewer, self._now_ns = source, viewer, time.time_ns()
        self.whole, self._sieve = source.whole, Sieve(source, viewer)
        self._at: int | None = None

    def records(self, selection: Selection = ALL) -> Iterator[Numbered]:
        if self.viewer.operator:
            return self._source.records(selection)
        # Chosen again by what is shown, or a filter would tell a lender who called its tool.
        return selection.among(self._sieve.sift(self._source.records(selection)))

    def unfiltered(self, deed: str) -> Source:
        """For operators. Anyone else is told that they may not do `deed`."""
        if not self.viewer.operator:
            raise Denied(f"only an operator may {deed}")
        return self._source

    def plain(self, reference: str) -> bytes:
        """Of a record that came from this view. Raises `Gone`."""
        return self._source.plain(reference)

    def payloads(self, record: ev.Record) -> dict[str, Any]:
        """Of a record that came from this view."""
        return self._source.payloads(record)

    def checkpoint(self) -> Checkpoint:
        return self._source.checkpoint()

    def observed(self) -> list[str]:
        return self.viewer.observed(self._state.capabilities.policy)

    def retired(self) -> int:
        return self._source.retired()

    def moment(self, seq: int | None, at_ns: int) -> tuple[int, int]:
        """The record `seq` with its time, or else the last one by `at_ns` with that."""
        if seq is None:
            return self._source.last_by(at_ns), at_ns
        for _, record in self.records(Selection(first=seq, last=seq)):
            return seq, record.at_ns
        gone = f"is retired: the log begins at {self.retired() + 1}"
        raise Invalid(
            f"record {seq} {gone if seq <= self.retired() else 'is not in hkos audit log'}"
        )

    def as_of(self, seq: int, at_ns: int) -> "View":
        """One whose state is that after record `seq`, and whose clock stands at `at_ns`."""
        view = View(self._source, self.viewer)
        view._at, view._now_ns = seq, at_ns
        return view

    def tasks(self) -> list[Task]:
        live = self._state.capabilities.tasks.values()
        return [task for task in live if self.viewer.sees(task.domain)]

    def keys(self) -> Iterator[tuple[ev.KeyCreated, bool]]:
        """Each key that is not revoked, and whether it works."""
        rights = self._state.capabilities
        for key in rights.keys.values():
            rule = rights.policy.agents.get(key.agent)
            if self.viewer.sees(rule.domain if rule else ""):
                yield key, rights.runs(key.holder, key.agent)

    def memory(self, prefix: str) -> Iterator[tuple[str, Entry, Any]]:
        """Each key with its value. A user has those whose last write is theirs to see."""
        entries, seen = dict(self._state.ledger.entries), set()
        if not self.viewer.operator:
            # No record is left to say whose a retired write was, so the key's domain decides.
            for key, old in self._source.state(0).ledger.entries.items():
                if entries.get(key) == old and self.viewer.sees(key.partition("/")[0]):
                    entries[key] = replace(old, writer="")
                    seen.add(old.version)
            for _, record in self.records(Selection(last=self._at, kinds=("Wrote", "Restored"))):
                match record.event:
                    case ev.Wrote(version=version):
                        seen.add(version)
                    case ev.Restored(versions=versions):
                        seen.update(versions.values())
        for key in sorted(key for key in entries if key.startswith(prefix)):
            if (entry := entries[key]).reference and (
                self.viewer.operator or entry.version in seen
            ):
                yield key, entry, self._source.payload(entry.reference)

    def suspensions(self) -> Iterator[suspensions.Suspension]:
        source = self.unfiltered("review changed tools")
        return suspensions.waiting(self._state, source)

    def levels(self, unit: Unit) -> Limits:
        levels = self._state.levels(unit, self.viewer.sees)
        return {name: each for name, each in levels.items() if self._sees_level(name)}

    def balances(self) -> Iterator[Balance]:
        for budgets in (self._state.admission.risk, self._state.admission.tokens):
            yield from balances(budgets, self.levels(budgets.unit), self._now_ns)

    def approvals(self, id: str | None = None) -> Iterator[pending.Approval]:
        """All that wait, or the one named, whatever has become of it."""
        waiting = (hold for hold in self._holds().values() if hold.approved is None)
        for hold in [self._hold(id)] if id else waiting:
            found = pending.approval(
                hold, self._state, self._source, self._now_ns, self._sees_level
            )
            if not self.viewer.sees(found.domain):
                origins = [replace(each, name="", excerpt="") for each in found.origins]
                found = replace(_anonymous(found), left=None, level=None, origins=origins)
            yield found

    def before_ruling(self, id: str) -> tuple[pending.Approval, dict[str, int]]:
        """A hold that the viewer may approve, and what each level lacks to pay for it."""
        hold, (found,) = self._hold(id), self.approvals(id)
        domain = found.lender or found.domain
        if not (self.viewer.operator or domain in self.viewer.approves):
            raise Denied(f'only an operator or an approver of domain "{domain}" may approve {id}')
        mine = self.viewer.sees(found.domain)
        return found, pending.shortfalls(hold, self._state, self._now_ns) if mine else {}

    def doubts(self) -> Iterator[pending.Doubt]:
        for id, effect in self._state.admission.doubts.items():
            if self._concerns(effect.record, effect.terms):
                found = pending.doubt(id, effect, self._source)
                yield found if self.viewer.sees(found.domain) else _anonymous(found)

    def explanation(self, name: str) -> explanation.Explanation | None:
        """Of the verdict that has this number or call id, as things stood just before it."""
        named = [Selection(calls=(name,))]
        if name.isdecimal() and len(name) < 20:
            named.insert(0, Selection(first=int(name), last=int(name)))
        for seq, record in chain.from_iterable(map(self._source.records, named)):
            if self.viewer.sees(record.domain) and (tool := explanation.tool_judged(record)):
                state = self._source.state(seq - 1)
                found = explanation.of_record(state, record, tool, self.payloads(record))
                steps = found.steps
                if not self.viewer.sees_rule(state.capabilities.policy, tool):
                    steps = replace(steps, table=None, rules=[], risk=None, price=None)
                    found = replace(found, notes=[NOT_YOURS])
                budgets = [each for each in steps.budgets if self._sees_level(each.level)]
                return replace(found, steps=replace(steps, budgets=budgets))
        return None

    @cached_property
    def _state(self) -> State:
        """All teams', since `apply` needs every record."""
        return self._source.state(self._at)

    def _sees_level(self, level: str) -> bool:
        return self.viewer.operator or level != HOST

    def _concerns(self, record: ev.Record, terms: ev.Held | ev.Reserved) -> bool:
        return self.viewer.sees(record.domain) or self.viewer.sees(terms.lender)

    def _holds(self) -> dict[str, Hold]:
        live = self._state.admission.holds.live(self._now_ns)
        return {id: hold for id, hold in live.items() if self._concerns(hold.record, hold.terms)}

    def _hold(self, id: str) -> Hold:
        if hold := self._holds().get(id):
            return hold
        raise Invalid(f"no call is held as {id}: it may be used or expired; see hkos approvals")


def _anonymous(call: Pending) -> Pending:
    """For the lender of its tool."""
    return replace(call, agent="", task="")
