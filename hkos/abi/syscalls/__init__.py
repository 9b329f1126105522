"""What an agent may ask. The gate's dispatch, the SDK and the reference all follow `TABLE`.

A field of type `bytes` holds JSON text.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hkos.abi.chat import Prompt, Reply, ToolSpec
from hkos.abi.syscalls import coherence, context, memory
from hkos.abi.syscalls.base import Count, Json, Name, Names, Row
from hkos.abi.syscalls.base import Syscall as Syscall

Priority = Literal["low", "normal", "high", "urgent"]
PRIORITIES: tuple[Priority, ...] = ("low", "normal", "high", "urgent")


class Login(Syscall[None], frozen=True):
    """Bind this connection to a key, and take back that key's tasks after a lost connection."""

    key: Name
    resume: list[Name] = []


class Started(Struct, frozen=True):
    task: str
    agent: str
    domain: str


class CtxAlloc(Syscall[Started], frozen=True):
    """What is left out is inherited. What is given can only narrow it."""

    goal: Annotated[str, Meta(max_length=1 << 20)] = ""
    tools: Names | None = None
    models: Names | None = None
    reads: Names | None = None
    writes: Names | None = None
    context_budget: Count | None = None
    token_budget: Count | None = None
    time_budget: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    risk_budget: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    priority: Priority | None = None


class Fork(CtxAlloc, frozen=True):
    pass


class Exit(Syscall[None], frozen=True):
    pass


class LlmInfer(Syscall[Reply], frozen=True):
    prompt: Prompt
    model: Name = "default"
    stream: bool = False


class ToolList(Syscall[list[ToolSpec]], frozen=True):
    pass


class ToolInvoke(Syscall[bytes], frozen=True):
    tool: Name
    args: Json
    key: Name | None = None
    wait: Annotated[float, Meta(ge=0, le=86_400)] | None = None
    """Seconds to wait if it is held for approval."""


class IrrevCommit(ToolInvoke, frozen=True):
    pass


class Appeal(Syscall[str], frozen=True):
    tool: Name
    args: Json
    reason: Annotated[str, Meta(min_length=1, max_length=4000)]


class Stored(Struct, frozen=True):
    json: bytes | None
    version: int
    labels: list[str]


class MemRead(Syscall[Stored], frozen=True):
    key: Name
    domain: Name | None = None


class MemWrite(Syscall[int], frozen=True):
    key: Name
    value: Json
    if_version: Count | None = None


class Checkpoint(Syscall[str], frozen=True):
    state: Json


class Restore(Syscall[bytes], frozen=True):
    checkpoint: Name | None = None


TABLE = {
    "login": Row(Login, None, "core"),
    "ctx_alloc": Row(CtxAlloc, None, "core"),
    "llm_infer": Row(LlmInfer, "infer", "fast path", cancellable=True),
    "tool_invoke": Row(ToolInvoke, "call", "fast path", cancellable=True),
    "tool_list": Row(ToolList, None, "fast path", cancellable=True),
    "mem_read": Row(MemRead, "read", "fast path"),
    "mem_write": Row(MemWrite, "write", "core"),
    "irrev_commit": Row(IrrevCommit, "call", "core", cancellable=True),
    "appeal": Row(Appeal, "call", "core"),
    "checkpoint": Row(Checkpoint, None, "core"),
    "restore": Row(Restore, None, "core"),
    "fork": Row(Fork, None, "core"),
    "exit": Row(Exit, None, "core"),
    **memory.TABLE,
    **coherence.TABLE,
    **context.TABLE,
}
TYPES: dict[str, type[Any]] = {name: row.type for name, row in TABLE.items()}
NAMES = {row.type: name for name, row in TABLE.items()}
