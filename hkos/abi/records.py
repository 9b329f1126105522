"""What the audit log holds. docs/log-format.md describes the same for outsiders.

Stored logs must open in every later release. So add events and optional fields freely, and never
rename one or change its meaning.
"""

from typing import Literal

from msgspec import Struct

from hkos.abi.policy import Limits, Policy, Unit
from hkos.abi.tasks import Labels, Task

FORMAT = 1

Outcome = Literal["committed", "not_applied", "in_doubt", "released"]
"""`released` is a call that the agent runs itself: it is charged as it is handed over."""

Review = Literal["applying", "applied", "discarded", "unchanged"]
"""`applying` is on disk before any file changes. Each of the others is the last word."""

Sealed = dict[str, list[str]]
"""References to payloads, by their part in the call: `prompt`, `args`, `result`, `value`…"""


class Event(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Booted(Event, frozen=True):
    format: int
    mode: str
    policy: Policy
    unclean: bool = False
    """The last run was cut off, so its final records of hot calls may be missing."""
    torn_bytes: int = 0


class Reloaded(Event, frozen=True):
    policy: Policy


class Stopped(Event, frozen=True):
    pass


class Attached(Event, frozen=True):
    """A fast path took the capability table. If one died before it, hot records may be missing."""


class Rotated(Event, frozen=True):
    """Checkpoints are signed by a new key, for which the one before it vouches."""

    key: str
    endorsement: str


class Erased(Event, frozen=True):
    """The keys in these slots are destroyed, and with them all that they sealed."""

    slots: list[int]
    tasks: list[str] = []
    keys: list[str] = []
    """Of memory."""


class Retired(Event, frozen=True):
    """The first `length` records may leave the state folder: a snapshot stands for them."""

    length: int


class Recovered(Event, frozen=True):
    """This log came from a backup, so it may lack effects that ran. New ones are held."""

    lacks: int = 0
    """How many later records a witness, or the log that it replaced, had seen."""


class Reconciled(Event, frozen=True):
    """An operator has dealt with what the backup lacked."""


class KeyCreated(Event, frozen=True):
    key: str
    agent: str
    digest: str
    holder: int | None = None
    """The key works only while the policy lets this uid run its agent."""
    run: str = ""
    """The task of `hkos run` that it was made for, and ends with."""


class KeyRevoked(Event, frozen=True):
    key: str
    tasks: list[str]


class TaskStarted(Event, frozen=True):
    task: Task


class TaskEnded(Event, frozen=True):
    tasks: list[str]
    reason: str


class Paused(Event, frozen=True):
    tasks: list[str]


class Resumed(Event, frozen=True):
    tasks: list[str]


class Reviewed(Event, frozen=True):
    """A step in what became of a run's changes to its workspace."""

    step: Review


class Revoked(Event, frozen=True):
    tasks: list[str]
    capabilities: list[str]


class Tainted(Event, frozen=True):
    tasks: list[str]
    labels: list[str]


class Wrote(Event, frozen=True):
    """With no `value` among its payloads, it deletes."""

    key: str
    version: int
    expires_ns: int = 0


class Cleared(Event, frozen=True):
    """An operator has read this version, and takes its labels off."""

    key: str
    version: int


class Read(Event, frozen=True):
    key: str
    version: int


class Checkpointed(Event, frozen=True):
    """The checkpoint's id is the record's `call`."""


class Restored(Event, frozen=True):
    checkpoint: str
    versions: dict[str, int]
    """Each key that was put back, with the new version that it took."""


class Reserved(Event, frozen=True):
    """The effect's id is the record's `call`."""

    tool: str
    risk: int
    limits: Limits
    fingerprint: str
    key: str | None = None
    """A keyed digest of the idempotency key."""
    joins: bool = False
    """The key is the gate's own, and lasts only until the result is delivered."""
    approval: str = ""
    concerns: list[str] = []
    """What would have stopped it, but for that approval or for observe mode."""
    lender: str = ""
    """The other domain whose tool this is."""


class Held(Event, frozen=True):
    """The hold's id is the record's `call`."""

    tool: str
    risk: int
    limits: Limits
    fingerprint: str
    concerns: list[str]
    expires_ns: int
    lender: str = ""
    """The other domain whose tool this is. Its approvers decide, and not the caller's."""


class Ruled(Event, frozen=True):
    approved: bool


class Resolved(Event, frozen=True):
    """An operator's word on an effect that was in doubt."""

    applied: bool


class Delivered(Event, frozen=True):
    key: str


class Granted(Event, frozen=True):
    level: str
    unit: Unit
    amount: int


class Dispatched(Event, frozen=True):
    pass


class Settled(Event, frozen=True):
    outcome: Outcome


class Repeated(Event, frozen=True):
    """An idempotency key came again, and was answered with the first result."""

    effect: str


class Leased(Event, frozen=True):
    """The task's lease becomes `held` tokens, after `used` of them are spent."""

    limits: Limits
    used: int
    held: int


class Inferred(Event, frozen=True):
    model: str
    stop: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    estimated: bool = False
    api: str = ""
    """The form of its payloads, if they were relayed as they came."""
    took_ms: int = 0
    """Since its right was checked. It is recorded as it ends, when that right may be gone."""


class Prompted(Event, frozen=True):
    """A prompt whose reply is still coming, recorded early because a call in it is released."""

    model: str
    api: str


class Pinned(Event, frozen=True):
    """A tool of an MCP server is served only while its description has this digest."""

    tool: str
    digest: str


class Suspended(Event, frozen=True):
    """Its description has changed to this one, which waits for an operator."""

    tool: str
    digest: str


class Listed(Event, frozen=True):
    """A task was shown its tools, or its servers' resources or prompts."""

    what: str


class Invoked(Event, frozen=True):
    """A call to a tool that is not irreversible."""

    tool: str
    failed: bool = False
    took_ms: int = 0


class Passed(Event, frozen=True):
    """A call that the agent runs itself, and that had nothing to be charged or held for."""

    tool: str
    unlisted: bool = False
    """Only observe mode let it through."""


class Connected(Event, frozen=True):
    """The proxy is about to connect. `tool` is set if a tool asked, and not a task."""

    host: str
    port: int
    addresses: list[str]
    tool: str = ""


class Disconnected(Event, frozen=True):
    sent_bytes: int
    received_bytes: int


class Refused(Event, frozen=True):
    action: str
    target: str
    code: str
    fingerprint: str = ""
    """Set if admission refused it."""
    key: str | None = None


HotEvent = (
    Inferred | Prompted | Listed | Invoked | Passed | Read | Connected | Disconnected | Refused
)
"""All that the fast path may put in the log. None of these changes the core's state."""

TaskEvent = KeyCreated | KeyRevoked | TaskStarted | TaskEnded | Revoked | Tainted
LedgerEvent = Wrote | Cleared | Checkpointed | Restored
AdmissionEvent = (
    Reserved | Dispatched | Settled | Repeated | Delivered | Leased | Pinned | Suspended
)
OperatorEvent = Held | Ruled | Resolved | Granted | Paused | Resumed | Reviewed | Reconciled
KernelEvent = Booted | Reloaded | Stopped | Attached | Rotated | Erased | Retired | Recovered
AnyEvent = KernelEvent | TaskEvent | LedgerEvent | AdmissionEvent | OperatorEvent | HotEvent


class Record(Struct, frozen=True, omit_defaults=True):
    at_ns: int
    event: AnyEvent
    call: str = ""
    """Shared by all the records of one syscall."""
    task: str = ""
    agent: str = ""
    domain: str = ""
    labels: Labels = {}
    sealed: Sealed = {}
    uid: int | None = None
    """The unix user who ordered it, if one did."""


def record(
    event: AnyEvent,
    call: str,
    task: Task | None,
    sealed: Sealed,
    at_ns: int,
    uid: int | None = None,
) -> Record:
    """`event`, stamped with who caused it and what they had seen."""
    if task is None:
        return Record(at_ns, event, call, sealed=sealed, uid=uid)
    return Record(at_ns, event, call, task.id, task.agent, task.domain, task.labels, sealed, uid)


def slot_of(reference: str) -> int:
    return int(reference.partition(":")[0])
