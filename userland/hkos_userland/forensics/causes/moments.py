"""Records as things that a task took in or gave out. A payload is opened only if it is needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.pages import About
from hkos.abi.policy import SCALE
from hkos_fastpath.provenance import history
from hkos_userland.forensics.causes.content import Content, text_of
from hkos_userland.forensics.causes.graph import Gone, Kind, Step
from hkos_userland.forensics.causes.lookups import Lookups, version_of
from hkos_userland.forensics.selection import Numbered, is_scan, tool_of
from hkos_userland.forensics.source import Missing

MAX_TEXT_CHARS = 300
CALLS: tuple[Kind, ...] = ("effect", "hold", "refusal", "call")
INPUTS: tuple[Kind, ...] = ("result", "read", "restore")
KINDS = tuple(
    "TaskStarted Inferred Prompted Invoked Passed Reserved Held Refused Settled Resolved Repeated"
    " Wrote Read Checkpointed Restored Connected".split()
)
"""The events that have moments."""


@dataclass(eq=False)
class Moment:
    id: str
    kind: Kind
    name: str
    seq: int
    record: ev.Record
    open: Callable[[], Any] = field(repr=False)
    at_ns: int = 0
    lost: Gone = ""

    def __post_init__(self) -> None:
        self.at_ns = self.at_ns or self.record.at_ns

    @property
    def order(self) -> tuple[int, bool, int, bool]:
        """By time, since a hot call's record may follow a later one's."""
        return self.at_ns, self.kind not in ("message", "reply"), self.seq, ":" not in self.id

    @cached_property
    def payload(self) -> Any:
        return self.open()

    @property
    def gone(self) -> Gone:
        if isinstance(self.payload, Missing):
            return self.lost or ("erased" if self.payload is Missing.ERASED else "absent")
        return ""

    @cached_property
    def content(self) -> Content:
        if self.gone or self.payload is None:
            return Content()
        if self.kind == "reply":
            return Content(*(s.text for s in history.read_reply(text_of(self.payload).encode())))
        return Content(text_of(self.payload))

    def step(self, log: Lookups) -> Step:
        record, text = self.record, " ".join(self.content.texts)
        text = text if len(text) <= MAX_TEXT_CHARS else text[: MAX_TEXT_CHARS - 1] + "…"
        who = self.at_ns, record.call, record.task, record.agent, record.domain
        risk = getattr(record.event, "risk", 0) / SCALE
        outcome = _outcome(log, self)
        return Step(self.id, self.seq, self.kind, self.name, text, *who, risk, outcome, self.gone)


def moments(log: Lookups, seq: int, record: ev.Record) -> Iterator[Moment]:
    """What went out comes before what came back."""

    def made(kind: Kind, name: str, open: Callable[[], Any] | str, suffix: str = "") -> Moment:
        open = partial(part, log, record, open) if isinstance(open, str) else open
        return Moment(f"{seq}{suffix}", kind, name, seq, record, open)

    match record.event:
        case ev.TaskStarted():
            yield made("goal", "", "goal")
        case ev.Inferred(model=model):
            yield made("reply", model, "reply")
        case ev.Prompted(model=model):
            yield made("reply", model, lambda: Missing.ABSENT)
        case ev.Invoked(tool=tool):
            yield made("call", tool, "args", ":args")
            yield made("result", tool, "result")
        case ev.Passed(tool=tool):
            yield made("call", tool, "args")
        case ev.Reserved(tool=tool):
            yield made("effect", tool, "args")
        case ev.Held(tool=tool):
            yield made("hold", tool, "args")
        case ev.Refused(target=target):
            yield made("refusal", target, "args")
        case ev.Settled() | ev.Resolved() if "result" in record.sealed:
            yield made("result", "", "result")
        case ev.Repeated(effect=effect):
            yield made("call", tool := tool_called(log, effect), "args", ":args")
            ends = log.of_call(effect, ev.Settled, ev.Resolved)
            yield made("result", tool, partial(part, log, ends[-1][1] if ends else None, "result"))
        case ev.Wrote(key=key):
            yield made("write", key, partial(_stored, log, record))
        case ev.Read(key=key, version=version) if version and not is_scan(record.event):
            yield made("read", key, lambda: written(log, seq, record, key).payload)
        case ev.Checkpointed():
            yield made("checkpoint", record.call, "state")
        case ev.Restored(checkpoint=id):
            yield made("restore", id, lambda: saved(log, record, id).payload)
        case ev.Connected(host=host):
            yield made("connection", host, lambda: {"host": host})


def part(log: Lookups, record: ev.Record | None, name: str) -> Any:
    """One payload, without the cost of opening the record's others."""
    if record is None:
        return Missing.ABSENT
    alone = {name: record.sealed[name]} if record.sealed.get(name) else {}
    return log.view.payloads(replace(record, sealed=alone)).get(name)


def _stored(log: Lookups, write: ev.Record) -> Any:
    """The value, with any other words of its writer's that a reader gets."""
    value, about = part(log, write, "value"), part(log, write, "about")
    words = convert(about | {"kernel": {}}, About).words if isinstance(about, dict) else []
    return {"value": value, "about": words} if words else value


def tool_called(log: Lookups, call: str) -> str:
    return next((tool_of(record.event) or "" for _, record in log.of_call(call, ev.Reserved)), "")


def written(log: Lookups, seq: int, read: ev.Record, key: str) -> Moment:
    """The write whose value a read got, even if a restore has put it back since."""
    found: Numbered | None = log.write(key, version := version_of(read, key), seq)
    while found and isinstance(found[1].event, ev.Restored):
        found = log.put_back(key, *found)
    if found:
        return next(moments(log, *found))
    return _missing(log, f"{key}@{version}", "write", key, read, key.partition("/")[0])


def saved(log: Lookups, restore: ev.Record, id: str) -> Moment:
    for found in log.of_call(id, ev.Checkpointed):
        return next(moments(log, *found))
    return _missing(log, id, "checkpoint", id, restore, restore.domain)


def _missing(log: Lookups, id: str, kind: Kind, name: str, by: ev.Record, domain: str) -> Moment:
    nobody = ev.Record(by.at_ns - 1, by.event, domain=domain)
    return Moment(id, kind, name, 0, nobody, lambda: Missing.ABSENT, lost=log.why_missing(domain))


def _outcome(log: Lookups, moment: Moment) -> str:
    event, call = moment.record.event, moment.record.call
    match event:
        case ev.Reserved():
            later = log.of_call(call, ev.Dispatched, ev.Settled, ev.Resolved)
            return _word(later[-1][1].event) if later else "reserved"
        case ev.Held():
            rulings = log.of_call(call, ev.Ruled)
            return _word(rulings[-1][1].event) if rulings else "not ruled on"
    return _word(event)


def _word(event: ev.AnyEvent) -> str:
    match event:
        case ev.Settled(outcome=outcome):
            return outcome
        case ev.Resolved(applied=applied):
            return "committed" if applied else "not_applied"
        case ev.Ruled(approved=approved):
            return "approved" if approved else "denied"
        case ev.Refused(code=code):
            return code
        case ev.Dispatched():
            return "dispatched"
        case ev.Repeated():
            return "repeated"
        case ev.Invoked(failed=True):
            return "failed"
    return ""
