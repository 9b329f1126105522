"""What may be asked of the trusted core, and the one thing that it asks of the gate."""

from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from hkos.abi.policy import Policy, Right, Unit
from hkos.abi.records import Cleared, Erased, Outcome, Reconciled, Record, Retired, Review, Sealed
from hkos.abi.tasks import Labels, Task

R_co = TypeVar("R_co", covariant=True)

HOST_SLOT = 0
"""The key that seals what belongs to no task."""

Payloads = dict[str, list[bytes]]
"""Plain JSON, by its part in the call. The log keeps it sealed."""


class Call(Struct, Generic[R_co], frozen=True):
    """A message to `service`, which answers with an `R_co`."""

    service: ClassVar[str]
    cancellable: ClassVar[bool] = False
    """Whether a service in another process is told when the caller stops waiting."""


class Order(Struct, frozen=True, kw_only=True):
    """A call that a unix user may make. The operator's socket fills in who did."""

    uid: int | None = None


class ToCapabilities(Call[R_co], frozen=True):
    service = "capabilities"


class Identify(ToCapabilities[tuple[str, str]], frozen=True):
    """Answers with the id of this API key, and its agent."""

    call: str
    key: str


class Check(ToCapabilities[Task], frozen=True):
    task: str
    need: tuple[Right, str] | None = None


class Start(ToCapabilities[str], frozen=True):
    """A root task for `key`, or a child of `parent`. What is not narrowed is inherited."""

    call: str
    key: str
    parent: str | None
    goal: bytes
    only: dict[Right, list[str]] = {}
    budgets: dict[Unit, int] = {}
    context_tokens: int | None = None
    time_ns: int | None = None
    priority: int | None = None
    id: str | None = None
    """For a conversation whose first records are in the log already."""


class Launch(ToCapabilities[tuple[str, Task, dict[str, Any]]], Order, frozen=True):
    """Start a run. Answers with a key that ends with it, its task, and its confinement."""

    agent: str
    command: bytes


class End(ToCapabilities[bool], Order, frozen=True):
    """Answers whether its processes, if the kernel knows of any, are known to have obeyed."""

    task: str
    reason: str


class Pause(ToCapabilities[bool], Order, frozen=True):
    """Answers as `End` does."""

    task: str
    paused: bool


class Attest(ToCapabilities[None], Order, frozen=True):
    """Record a step in the review of a run's workspace."""

    task: str
    step: Review
    changes: bytes = b"null"


class Taint(ToCapabilities[None], frozen=True):
    call: str
    task: str
    labels: list[str]


class Attach(ToCapabilities[None], frozen=True):
    """Asks for the whole capability table to be pushed."""


class CreateKey(ToCapabilities[str], Order, frozen=True):
    agent: str


class RevokeKey(ToCapabilities[None], Order, frozen=True):
    key: str


class Revoke(ToCapabilities[None], Order, frozen=True):
    capability: str


class Reload(ToCapabilities[None], Order, frozen=True):
    """`config` is for the fast path. The core passes it on unread."""

    policy: Policy
    config: bytes


class Declare(ToCapabilities[None], Order, frozen=True):
    event: Erased | Retired | Reconciled | Cleared
    stale: list[str] = []
    """For `Push`."""


class Push(Call[bool], frozen=True):
    """Tasks as they now stand, or None for those that have ended. Answers as `End` does."""

    service = "gate"
    tasks: dict[str, Task | None]
    whole: bool = False
    config: bytes | None = None
    stale: list[str] = []
    """Memory keys that an operator has changed. One that ends in `*` stands for many."""


class Value(Struct, frozen=True):
    json: bytes | None
    """None, with version 0, if the key holds nothing."""
    version: int
    labels: Labels
    writer: str = ""
    at_ns: int = 0
    expires_ns: int = 0
    about: bytes | None = None
    """A `hkos.abi.pages.About`, which the core keeps unread."""


class ToLedger(Call[R_co], frozen=True):
    service = "ledger"
    call: str
    task: str


class Write(ToLedger[Value], frozen=True):
    """Answers with the new entry, less its payloads. With no `json`, it deletes."""

    key: str
    json: bytes | None
    if_version: int | None = None
    about: bytes | None = None
    expires_ns: int = 0


class Load(ToLedger[Value], frozen=True):
    key: str
    before: int | None = None
    """Asks for the last version below this one. A deletion has a version, and no JSON."""


class Scan(ToLedger[dict[str, Value]], frozen=True):
    """The next few keys that begin with `prefix`, in order. Empty once there are no more."""

    prefix: str
    after: str = ""


class Mark(ToLedger[None], frozen=True):
    """Take a checkpoint."""

    json: bytes


class Rewind(ToLedger[Value], frozen=True):
    """Restore a checkpoint. Answers with its state."""

    checkpoint: str | None


class ToAdmission(Call[R_co], frozen=True):
    service = "admission"


class Case(Struct, frozen=True, omit_defaults=True):
    """What the gate knows of a call, besides its arguments."""

    untraced: bool = False
    """A target cannot be traced to a trusted source."""
    appealed: bool = False
    joins: bool = False
    free: bool = False
    """The tool is no effect, so nothing need be recorded unless a rule has a say."""
    evidence: Payloads = {}
    """For the approver and the log: `origins`, and the agent's `appeal`."""


class Reserve(ToAdmission[bytes | None], frozen=True):
    """Answers with the first result if `key` is done. Otherwise `call` is now a permit."""

    call: str
    task: str
    tool: str
    args: bytes
    key: str | None = None
    case: Case = Case()


class Judge(Reserve, frozen=True):
    """Refuse what the rules forbid outright. Nothing is charged, and nothing held."""


class Dispatch(Reserve, frozen=True):
    """Use the permit. It works once, and only for the very call that was reserved."""


class Rush(Reserve, frozen=True):
    """Reserve and dispatch in one message, for a tool that can start at once."""


class Release(Reserve, frozen=True):
    """Charge for a call that the agent will run itself. It is never refunded."""


class Deliver(ToAdmission[None], frozen=True):
    """The result under the gate's own `key` has reached its caller."""

    agent: str
    key: str


class Rule(ToAdmission[None], Order, frozen=True):
    hold: str
    approved: bool
    note: bytes = b'""'


class Resolve(ToAdmission[None], Order, frozen=True):
    effect: str
    applied: bool
    result: bytes = b"null"


class TopUp(ToAdmission[None], Order, frozen=True):
    level: str
    unit: Unit
    amount: int
    note: bytes = b'""'


class Pin(ToAdmission[bool], frozen=True):
    """Whether a tool may be served with this description. The first one seen is trusted."""

    tool: str
    description: bytes


class Accept(ToAdmission[None], Order, frozen=True):
    tool: str
    digest: str


class Settle(ToAdmission[None], frozen=True):
    call: str
    outcome: Outcome
    result: bytes


class Abandon(ToAdmission[None], frozen=True):
    """Nobody will report on any open effect but those in `running`."""

    running: list[str]


class Grant(Struct, frozen=True):
    held: int
    tightest: str = ""
    why: str = ""
    """What that level has left, in words."""


class Lease(ToAdmission[Grant], frozen=True):
    """Report `used` tokens, and ask to hold `need`, or up to `want` if there is room to spare."""

    task: str
    used: int
    need: int
    want: int


class Forfeit(ToAdmission[None], frozen=True):
    """Nobody will report on any lease, so count them all as spent."""


class Follow(ToAdmission[None], frozen=True):
    """A record that another process applied."""

    record: Record


class Heed(Follow, frozen=True):
    service = "ledger"


class ToAudit(Call[R_co], frozen=True):
    service = "audit"


class Note(Struct, frozen=True, array_like=True):
    record: Record
    slot: int | None
    """None for a task that the core has not heard of, which gets a key of its own."""
    payloads: Payloads


class Notes(ToAudit[None], frozen=True):
    """Records of hot calls. Answers once they are on disk."""

    notes: list[Note]


class Append(ToAudit[None], frozen=True):
    """Answers once the record is on disk, or, if not `durable`, once it has its place."""

    record: Record
    durable: bool


class Seal(ToAudit[tuple[int, Sealed]], frozen=True):
    """Seal under the key in `slot`. With none, under that of `task`, or a new one."""

    slot: int | None
    payloads: Payloads
    task: str = ""


class Unseal(ToAudit[bytes], frozen=True):
    reference: str


class Sign(ToAudit[None], Order, frozen=True):
    """Send the witness a checkpoint of all that is in the log."""


class Rotate(ToAudit[str], Order, frozen=True):
    """Sign with a new key from now on. Answers with its public half."""
