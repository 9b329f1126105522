"""What each record says was asked, and what the answer was."""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from hashlib import sha256

from msgspec import Struct, msgpack

from hkos.abi import arguments
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal
from hkos.abi.tasks import Labels
from hkos_policies.hosts import spell
from hkos_userland.forensics.repeats import Recent, once
from hkos_userland.forensics.source import Gone, Missing, Source

Ruling = ev.Reserved | ev.Repeated | ev.Held | ev.TaskStarted | ev.Restored | Refusal | None
"""None allows a call, with nothing to charge or remember."""

JUDGED = ("call", "infer", "read", "write", "connect")

_TASK = re.compile(r"task (t-\w+) ")
_TOKENS = re.compile(r"a (prompt of|call that needs) (\d+) tokens")


class Untold(StrEnum):
    """Why a call cannot be decided again."""

    ERASED = "erased"
    OUTSIDE = "outside"
    NO_VERDICT = "no_verdict"
    UNRECORDED = "unrecorded"


class Call(Struct):
    seq: int
    record: ev.Record
    action: str
    target: str
    recorded: Ruling
    task: str
    """Whose rights it used. A conversation's first request uses those of another task."""
    labels: Labels
    began_ns: int
    by_core: bool = False
    """Whether the verdict took its place in the log as it was given."""
    untold: Untold | None = None

    args: bytes | None = None
    """None if they are no JSON object."""
    digest: str = ""
    """Of the agent, the tool and the arguments. Anybody can make it, unlike a fingerprint."""
    fingerprint: str = ""
    key: str | None = None
    joins: bool = False
    untraced: bool | None = False
    """None for a refusal, whose record does not say."""
    appealed: bool = False
    agents_own: bool = False
    """The agent runs this tool itself."""

    tokens: int = 0
    prompt_tokens: int = 0

    @property
    def waits(self) -> bool:
        """Whether it met the hold of an identical call. The gate records that, some time later."""
        return isinstance(self.recorded, Refusal) and self.recorded.code == "ApprovalPending"


class Calls:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._allowed = Recent()
        self._keyed: dict[str, ev.Reserved] = {}
        self._fingerprints: dict[str, str] = {}
        """Of calls that were held or keyed, by their digests."""
        self._owners: dict[str, str] = {}
        """The same, the other way round."""

    def __iter__(self) -> Iterator[tuple[int, ev.Record, Call | None]]:
        """Every record, once, with the call that it gives the verdict on."""
        for seq, record in once(self._source.records()):
            yield seq, record, self._read(seq, record)

    def _read(self, seq: int, record: ev.Record) -> Call | None:
        def call(action: str, target: str, ruling: Ruling = None, took_ms: int = 0) -> Call:
            began_ns = record.at_ns - took_ms * 10**6
            by_core = not isinstance(record.event, ev.HotEvent)
            return Call(
                seq, record, action, target, ruling, record.task, record.labels, began_ns, by_core
            )

        match event := record.event:
            case ev.Reserved() | ev.Held():
                return self._admitted(call("call", event.tool, event), event)
            case ev.Repeated(effect=effect):
                first = self._keyed.get(effect)
                return self._admitted(call("call", first.tool if first else "", event), first)
            case ev.Invoked() | ev.Passed() if record.call not in self._allowed:
                self._allowed.add(record.call)
                found = call("call", event.tool, None, getattr(event, "took_ms", 0))
                found.agents_own = isinstance(event, ev.Passed)
                return self._with_args(found)
            case ev.Refused():
                return self._refused(call(event.action, event.target), event)
            case ev.Inferred():
                found = call("infer", event.model, None, event.took_ms)
                found.tokens = event.prompt_tokens + event.completion_tokens
                found.prompt_tokens = event.prompt_tokens if "options" in record.sealed else 0
                return found
            case ev.Read(key=key) | ev.Wrote(key=key):
                return call("read" if isinstance(event, ev.Read) else "write", key)
            case ev.Connected(host=host, port=port) if record.task:
                return call("connect", spell(host, port))
            case ev.Checkpointed():
                return call("checkpoint", "")
            case ev.Restored():
                return call("restore", event.checkpoint, event)
            case ev.TaskStarted():
                return call("start", record.task, event)
        return None

    def _admitted(self, call: Call, terms: ev.Reserved | ev.Held | None) -> Call:
        if terms is None:
            call.untold = Untold.OUTSIDE
            return call
        call.fingerprint, call.appealed = terms.fingerprint, "appeal" in call.record.sealed
        call.untraced = "provenance" in terms.concerns
        if isinstance(terms, ev.Reserved):
            call.key, call.joins = terms.key, terms.joins
            self._allowed.add(call.record.call)
            if terms.key and terms is call.recorded:
                self._keyed[call.record.call] = terms
        return self._with_args(call)

    def _refused(self, call: Call, event: ev.Refused) -> Call:
        sealed = call.record.sealed
        reason = self._source.payload(sealed["reason"][0]) if "reason" in sealed else ""
        call.recorded, call.by_core = Refusal(event.code, str(reason)), bool(event.fingerprint)
        call.fingerprint, call.key, call.appealed = event.fingerprint, event.key, "appeal" in sealed
        # A call joins a hold only if it has a concern of its own, but the record names none.
        call.untraced = True if call.waits else None
        of_policy = (call.waits or event.code in ("Denied", "OverBudget")) and call.record.task
        if not of_policy or call.record.call in self._allowed:  # It was cut short once allowed.
            call.untold = Untold.NO_VERDICT
        elif isinstance(reason, Missing):
            call.untold = _untold(reason)
        elif event.action not in JUDGED or not event.target:
            call.untold = Untold.UNRECORDED
        else:
            if named := _TASK.match(call.recorded.message):
                call.task = named[1]
            if sized := _TOKENS.match(call.recorded.message):
                call.tokens = int(sized[2])
                call.prompt_tokens = call.tokens * (sized[1] == "prompt of")
            if event.action == "call":
                self._with_args(call)
        return call

    def _with_args(self, call: Call) -> Call:
        record = call.record
        try:
            text = self._source.plain(record.sealed["args"][0]) if "args" in record.sealed else b""
        except Gone as gone:
            call.untold = _untold(gone.marker)
            return call
        with suppress(Invalid):
            call.args = arguments.canonical(text.strip() or b"{}")
        parts = record.domain, record.agent, call.target, call.args
        digest = call.digest = sha256(msgpack.encode(parts)).hexdigest()
        if not call.fingerprint:
            call.fingerprint = self._fingerprints.get(digest, digest)
        elif self._owners.get(call.fingerprint, digest) != digest:
            call.fingerprint = digest  # It claims the approval or the key of another call.
        elif call.key or isinstance(call.recorded, ev.Held):
            self._fingerprints[digest], self._owners[call.fingerprint] = call.fingerprint, digest
        return call


def _untold(marker: Missing) -> Untold:
    return Untold.ERASED if marker is Missing.ERASED else Untold.OUTSIDE
