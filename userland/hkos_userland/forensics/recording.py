"""All that some tasks asked and were told, for a rerun of their program."""

from math import inf
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.core import Value
from hkos.abi.errors import Invalid
from hkos_tcb.ledger import Entry
from hkos_userland.forensics import family
from hkos_userland.forensics.causes.lookups import version_of
from hkos_userland.forensics.repeats import once
from hkos_userland.forensics.selection import Numbered, Selection, is_scan
from hkos_userland.forensics.source import Gone
from hkos_userland.forensics.view import View

_PARTS = "value", "about"
_UNSEEN = "unseen"
"""In place of the reference to a payload whose record is out of sight."""


class Recording(Struct, frozen=True):
    records: list[Numbered]
    """Of the tasks and their children, each once. One whose answer lies in another record has
    borrowed it: a `Read` its `value`, `about`, labels and the rest of its `entry`, a `Repeated` its
    `result` and `tool`, and a `Restored` its `state`."""
    plain: dict[str, bytes]
    gone: dict[str, str]
    """What became of the payloads that are not in `plain`."""
    confinement: dict[str, Any] | None
    """Of the first task's agent, as the policy then had it."""


def recording(view: View, roots: list[str]) -> Recording:
    found = Recording([], {}, {_UNSEEN: "(not in the records that you have)"}, None)
    firsts = [_first(view, task) for task in roots]
    seq, first = firsts[0]
    if others := {record.agent for _, record in firsts} - {first.agent}:
        raise Invalid(
            f"one program is one agent, and these tasks are {first.agent}'s and {min(others)}'s"
        )
    children = set[str]().union(*(family.descendants(view, root, first.agent) for root in roots))
    lender = _Lender(view, found.plain)
    for number, record in list(once(view.records(Selection(tasks=(*roots, *children))))):
        found.records.append((number, whole := lender.complete(number, record)))
        for reference in (each for parts in whole.sealed.values() for each in parts):
            if reference not in found.plain and reference not in found.gone:
                try:
                    found.plain[reference] = view.plain(reference)
                except Gone as gone:
                    found.gone[reference] = str(gone.marker)
    for _, record in view.records(Selection(last=seq, kinds=("Booted", "Reloaded"))):
        if isinstance(record.event, ev.Booted | ev.Reloaded):
            rule = record.event.policy.agents.get(first.agent)
            found = replace(found, confinement=rule.confinement if rule else None)
    return found


def _first(view: View, task: str) -> Numbered:
    for found in view.records(Selection(tasks=(task,))) if task else ():
        return found
    raise Invalid(f'there is no record of a task called "{task[:64]}"; see hkos audit log')


class _Lender:
    def __init__(self, view: View, plain: dict[str, bytes]) -> None:
        self._view, self._plain = view, plain
        self._writes: dict[str, dict[int, Entry]] = {}
        self._cleared_ns: dict[int, int] = {}

    def complete(self, seq: int, record: ev.Record) -> ev.Record:
        lent: ev.Sealed = {}
        match record.event:
            case ev.Read(key=key, version=version) if version and not is_scan(record.event):
                return self._with_entry(record, self._entry(seq, key, version, record.at_ns))
            case ev.Repeated(effect=effect):
                lent["result"] = [_UNSEEN]
                for _, each in self._view.records(Selection(calls=(effect,), last=seq)):
                    if isinstance(each.event, ev.Reserved):
                        lent["tool"] = [reference := f"tool of {effect}"]
                        self._plain[reference] = json.encode(each.event.tool)
                    lent["result"] = each.sealed.get("result", lent["result"])
            case ev.Restored(checkpoint=id):
                marks = self._view.records(Selection(calls=(id,), kinds=("Checkpointed",)))
                lent["state"] = next((each.sealed["state"] for _, each in marks), [_UNSEEN])
        return replace(record, sealed=record.sealed | lent)

    def _with_entry(self, read: ev.Record, entry: Entry) -> ev.Record:
        stamp = entry.labels, entry.writer, entry.at_ns, entry.expires_ns
        name = f"version {entry.version} in {read.call}"
        self._plain[name] = json.encode(Value(None, entry.version, *stamp))
        parts = {"value": entry.reference, "about": entry.about, "entry": name}
        lent = {part: [reference] for part, reference in parts.items() if reference}
        return replace(read, sealed=read.sealed | lent, labels=entry.labels)

    def _entry(self, seq: int, key: str, version: int, at_ns: int) -> Entry:
        if key not in self._writes:
            self._writes[key] = {}
            for _, record in self._view.records(Selection(key=key, kinds=("Wrote", "Cleared"))):
                if isinstance(event := record.event, ev.Cleared):
                    self._cleared_ns.setdefault(event.version, record.at_ns)
                elif isinstance(event, ev.Wrote):
                    value, about = (record.sealed.get(part, [None])[0] for part in _PARTS)
                    stamp = record.labels, record.task, record.at_ns, event.expires_ns
                    self._writes[key][event.version] = Entry(value, event.version, *stamp, about)
        entry = self._writes[key].get(version) or self._from_ledger(seq, key, version)
        return replace(entry, labels={}) if self._cleared_ns.get(version, inf) < at_ns else entry

    def _from_ledger(self, seq: int, key: str, version: int) -> Entry:
        """A checkpoint put it back, or its write has been retired."""
        if self._view.viewer.operator:
            source = self._view.unfiltered("read the ledger")
            for at in (seq, *self._restores(key, version)):
                if (
                    entry := source.state(at).ledger.earlier(key, version + 1, 0)
                ).version == version:
                    return entry
        return Entry(_UNSEEN, version)

    def _restores(self, key: str, version: int) -> list[int]:
        """A read's record may come after that of a later write."""
        return [
            seq
            for seq, record in self._view.records(Selection(key=key, kinds=("Restored",)))
            if version_of(record, key) == version
        ]
