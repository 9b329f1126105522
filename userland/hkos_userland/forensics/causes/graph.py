"""What `hkos audit why` finds, for a terminal, a report or a console to draw.

Every string may hold agents' text as it is. Make it inert before it is shown.
"""

from typing import Literal

from msgspec import Struct

from hkos.abi.origins import Origin
from hkos_userland.forensics.explanation import Explanation

Kind = Literal[
    "effect",
    "hold",
    "refusal",
    "call",
    "result",
    "reply",
    "message",
    "goal",
    "write",
    "read",
    "checkpoint",
    "restore",
    "connection",
]
"""A `message` is one part of a prompt. A `call` is to a tool that is not irreversible."""

SOURCES: tuple[Kind, ...] = ("result", "message", "goal")
"""Where content comes into the kernel's sight."""

APPLIED = ("committed", "released", "in_doubt", "dispatched")
"""The outcomes of an effect that has, or may have, happened."""

Gone = Literal["", "erased", "retired", "absent"]
"""`absent` is in the log, but not in this bundle or not for this viewer."""


class Step(Struct, frozen=True):
    id: str
    """A record's number. `57:3` is the third part of its prompt, and `57:args` its arguments."""
    seq: int
    """0 if the record itself is gone."""
    kind: Kind
    name: str
    """The tool, memory key, model or host. For a message, who said it."""
    text: str
    """The start of its content."""
    at_ns: int = 0
    call: str = ""
    task: str = ""
    agent: str = ""
    domain: str = ""
    risk: float = 0
    outcome: str = ""
    """What became of an effect or a hold, or the code of a refusal."""
    gone: Gone = ""
    touch: Literal["", "copied", "exposed"] = ""
    """Going forward: whether it holds a value from the subject, or only came after it."""


class Link(Struct, frozen=True):
    cause: str
    effect: str
    kind: Literal["asked", "prompted", "returned", "stored", "approved", "copied", "exposed"]
    basis: Literal["recorded", "inferred"]
    """`recorded` is a fact of the log. `inferred` was found by matching text."""


class Hop(Struct, frozen=True):
    link: Link
    excerpt: str
    """The text around the value, in the link's cause."""
    also: list[str] = []
    """Other steps that held the value, and could have supplied it."""


class Trail(Struct, frozen=True):
    """One value, followed back as far as it goes."""

    step: str
    argument: str
    """Its path, such as `recipients[1]`."""
    value: str | int | float
    hops: list[Hop]
    """Nearest first. The last one's cause is where the value came from."""
    origin: Origin | None = None
    """What the gate recorded at the time, if the argument was a target."""
    whole: bool = True
    """False for a name or an address inside an argument that was composed, such as a command."""
    dark: bool = False
    """It ends where earlier content could not be searched, so the value may be older."""


class Grant(Struct, frozen=True):
    capability: str
    resource: str
    task: str
    seq: int
    uid: int | None
    """Who launched the task, if it is a run."""
    revoked: int | None = None
    """The record that took it away before the call."""


class Ruling(Struct, frozen=True):
    hold: str
    seq: int
    at_ns: int
    approved: bool
    uid: int | None
    note: str


class Authority(Struct, frozen=True):
    """Why the kernel let a call through, or did not. All of it is recorded."""

    grants: list[Grant]
    """From the task's own capability up to the one that the policy gave."""
    key: str
    policy: int | None
    """The record that put the policy in force."""
    explanation: Explanation | None
    rulings: list[Ruling]
    refusal: str = ""
    """What the caller was told, if it was refused."""


class Graph(Struct, frozen=True):
    subject: str
    forward: bool
    steps: list[Step]
    """In order of time."""
    links: list[Link]
    """Each joins two of `steps`. Those of the trails are among them."""
    trails: list[Trail]
    """Of each of the subject's arguments. Going forward, of each argument copied from it."""
    authority: Authority | None = None
    risk: float = 0
    """Going forward: the price of all the effects that were, or may have been, applied."""
    copied_risk: float = 0
    """The part of that whose arguments were copied from the subject."""
    notes: list[str] = []
    """What could not be followed, and why."""
