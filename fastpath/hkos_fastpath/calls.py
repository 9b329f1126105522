"""What the fast path's services ask of one another."""

from typing import Any, Literal

from msgspec import Struct

from hkos.abi.chat import Prompt, Reply, ToolSpec
from hkos.abi.core import Call, Case, Load, R_co, Rewind, Scan, Value, Write
from hkos.abi.policy import Policy
from hkos_policies.policy import Tenancy
from hkos_policies.schema import Config

RATE_LIMITED = "rate limited"
"""The `id` of an `Unavailable` that a model server caused by answering 429."""
CUT_OFF = "cut off"
"""The `id` of an `Unavailable` from a server that had the request, and may have worked on it."""


class Count(Call[int], frozen=True):
    service = "inference"
    cancellable = True
    domain: str
    model: str
    prompt: Prompt


class Generate(Call[Reply], frozen=True):
    service = "inference"
    cancellable = True
    call: str
    task: str
    domain: str
    priority: int
    model: str
    name: str
    """What its server is to be asked for."""
    prompt: Prompt
    stream: bool


class Progress(Call[None], frozen=True):
    """A generation has left the queue, or has produced more."""

    service = "gate"
    call: str
    text: str
    tokens: int
    reasoning: str = ""


class Answer(Struct, frozen=True):
    status: int
    headers: dict[str, str]
    """Those of the backend's that a client acts on."""
    body: bytes | None
    """None if it came as `Events`."""

    @property
    def busy(self) -> bool:
        return self.status in (429, 529)

    @property
    def declined(self) -> bool:
        """Whether the fault is the server's, so that another might serve the request."""
        return self.status == 429 or self.status >= 500


class Pass(Call[Answer], frozen=True):
    """Send a body to a model server as it is, in its turn."""

    service = "inference"
    cancellable = True
    call: str
    task: str
    domain: str
    priority: int
    model: str
    path: str
    headers: dict[str, str]
    body: bytes
    text: bytes = b""
    """What the server may have cached a beginning of."""
    stream: bool = False
    limit_is_ours: bool = False
    """Whether the kernel put the token limit in the body, and so may respell it."""
    deterministic: bool = False
    acts: bool = False
    """Whether the provider may run tools for it, so that it must be sent exactly once."""


class Retune(Call[None], frozen=True):
    """After a reload, who may use each model."""

    service = "inference"
    tenancy: dict[str, Tenancy]


class Events(Call[None], frozen=True):
    """More of a relayed stream. Answering late is what slows the backend down."""

    service = "gate"
    cancellable = True
    call: str
    events: list[bytes]


class ToContext(Call[R_co], frozen=True):
    service = "context"


class Get(ToContext[tuple[Value, bool]], frozen=True):
    """Also answers whether the cache served it, in which case the core has not recorded it."""

    load: Load


class Put(ToContext[Value], frozen=True):
    """Answers as `Write` does."""

    write: Write


class Walk(ToContext[dict[str, Value]], frozen=True):
    scan: Scan


class Forget(ToContext[None], frozen=True):
    """An operator has changed these keys. One that ends in `*` stands for many."""

    keys: list[str]


class PutBack(ToContext[Value], frozen=True):
    rewind: Rewind
    namespace: str
    """Where the keys that may change lie."""


class Adopt(Call[None], frozen=True):
    """A reloaded configuration. It reaches the gate inside the core's `Push`."""

    service = "tools"
    config: Config
    policy: Policy


class Describe(Call[ToolSpec], frozen=True):
    service = "tools"
    cancellable = True
    domain: str
    tool: str


Shelf = Literal["tools", "prompts", "resources"]
Listing = Literal[Shelf, "resourceTemplates"]


class Browse(Call[list[dict[str, Any]] | None], frozen=True):
    """One of an MCP server's lists, in MCP's own form. None if it has none, or none in time."""

    service = "tools"
    cancellable = True
    domain: str
    server: str
    listing: Listing
    patience_s: float


class SaysReadOnly(Call[bool], frozen=True):
    """Whether an MCP server annotates this tool of its own as one that only reads."""

    service = "tools"
    cancellable = True
    domain: str
    tool: str


class Changed(Call[None], frozen=True):
    """One of an MCP server's lists is no longer what it was. With no server, the kernel's own."""

    service = "gate"
    domain: str
    server: str
    shelf: Shelf


class Advanced(Call[None], frozen=True):
    """An MCP server's report on a call that is under way."""

    service = "gate"
    call: str
    done: float
    total: float | None
    message: str | None


class Invoke(Call[bytes], frozen=True):
    """Run a tool that is not irreversible."""

    service = "tools"
    cancellable = True
    call: str
    task: str
    domain: str
    tool: str
    args: bytes


class Commit(Call[tuple[bytes, bool]], frozen=True):
    """Run a tool as an effect. Also answers whether its key had run it already."""

    service = "tools"
    invoke: Invoke
    agent: str
    key: str | None
    case: Case


class Announce(Call[None], frozen=True):
    """A call has been held."""

    service = "inference"
    id: str
    domain: str
    agent: str
    task: str
    tool: str
    reason: str
