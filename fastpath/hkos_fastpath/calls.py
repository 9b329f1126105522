"""What the fast path's services ask of one another."""

from hkos.abi.chat import Prompt, Reply, ToolSpec
from hkos.abi.core import Call, Load, R_co, Rewind, Value, Write


class Count(Call[int], frozen=True):
    service = "inference"
    cancellable = True
    model: str
    prompt: Prompt


class Generate(Call[Reply], frozen=True):
    service = "inference"
    cancellable = True
    call: str
    domain: str
    priority: int
    model: str
    asked_for: str
    """The caller's own name for the model."""
    prompt: Prompt


class Progress(Call[None], frozen=True):
    """A generation has left the queue, or has produced more."""

    service = "gate"
    call: str
    text: str
    tokens: int


class ToContext(Call[R_co], frozen=True):
    service = "context"


class Get(ToContext[tuple[Value, bool]], frozen=True):
    """Also answers whether the cache served it, in which case the core has not recorded it."""

    load: Load


class Put(ToContext[int], frozen=True):
    write: Write


class PutBack(ToContext[Value], frozen=True):
    rewind: Rewind
    namespace: str
    """Where the keys that may change lie."""


class Describe(Call[ToolSpec], frozen=True):
    service = "tools"
    cancellable = True
    domain: str
    tool: str


class Invoke(Call[bytes], frozen=True):
    """Run a tool that is not irreversible."""

    service = "tools"
    cancellable = True
    call: str
    task: str
    domain: str
    tool: str
    args: bytes


class Commit(Invoke, frozen=True):
    """Run a tool as an effect: on a permit, and at most once for its key."""

    cancellable = False
    agent: str
    key: str | None
