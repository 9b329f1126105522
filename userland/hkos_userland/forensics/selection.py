"""Which records are wanted. No I/O."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from hkos.abi import records as ev

Numbered = tuple[int, ev.Record]
Verdict = Literal["allowed", "held", "refused", "approved", "denied"]


class Selection(Struct, frozen=True, kw_only=True):
    """A record must meet every field. None admits any, an empty tuple none, and bounds count."""

    first: int | None = None
    last: int | None = None
    since_ns: int | None = None
    until_ns: int | None = None
    domain: str | None = None
    agent: str | None = None
    tasks: tuple[str, ...] | None = None
    calls: tuple[str, ...] | None = None
    kinds: tuple[str, ...] | None = None
    """Names of events."""
    tool: str | None = None
    verdict: Verdict | None = None
    key: str | None = None
    """A key of memory that was read, written, put back, trusted or erased."""

    def admits(self, seq: int, record: ev.Record) -> bool:
        event = record.event
        return (
            (self.first is None or self.first <= seq)
            and (self.last is None or seq <= self.last)
            and (self.since_ns is None or self.since_ns <= record.at_ns)
            and (self.until_ns is None or record.at_ns <= self.until_ns)
            and (self.domain is None or self.domain == record.domain)
            and (self.agent is None or self.agent == record.agent)
            and (self.tasks is None or record.task in self.tasks)
            and (self.calls is None or record.call in self.calls)
            and (self.kinds is None or type(event).__name__ in self.kinds)
            and (self.tool is None or self.tool == tool_of(event))
            and (self.verdict is None or self.verdict == verdict_of(event))
            and (self.key is None or self.key in keys_of(event))
        )

    def among(self, records: Iterable[Numbered]) -> Iterator[Numbered]:
        """`records` are in order, and are read no further than need be."""
        for seq, record in records:
            if self.admits(seq, record):
                yield seq, record
            if self.last is not None and seq >= self.last:
                return


ALL = Selection()


def tool_of(event: ev.AnyEvent) -> str | None:
    if isinstance(event, ev.Refused):
        return event.target if event.action == "call" else None
    return getattr(event, "tool", None) or None


def verdict_of(event: ev.AnyEvent) -> Verdict | None:
    match event:
        case ev.Reserved() | ev.Invoked() | ev.Passed():
            return "allowed"
        case ev.Held() | ev.Refused(code="ApprovalPending"):
            return "held"
        case ev.Refused(action=action) if not action.startswith("relay "):  # That is a server's.
            return "refused"
        case ev.Ruled(approved=approved):
            return "approved" if approved else "denied"
    return None


def keys_of(event: ev.AnyEvent) -> Iterable[str]:
    match event:
        case ev.Wrote(key=key) | ev.Read(key=key) | ev.Cleared(key=key):
            return (key,)
        case ev.Erased(keys=keys):
            return keys
        case ev.Restored(versions=versions):
            return versions
    return ()


def is_scan(event: ev.AnyEvent) -> bool:
    """The kernel went through a prefix for a task. What the task then saw has reads of its own."""
    return isinstance(event, ev.Read) and event.key.endswith("*")
