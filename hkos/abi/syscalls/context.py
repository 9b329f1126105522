"""The calls of `task.ctx`. Their answers are JSON, since a page may hold what msgpack cannot."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hkos.abi.chat import MAX_MESSAGES, Message, Prompt, Reply
from hkos.abi.pages import Confidence, Note, Page, Ring
from hkos.abi.syscalls.base import Json, Name, Names, Row, Syscall

MAX_PAGES = 10_000
MAX_BYTES = 64 << 20
"""Of all the pages of one context, resident or not."""
MAX_FAULT_BYTES = 8 << 20

Fault = Literal["compulsory", "capacity", "conflict", "semantic", "stale", "silent"]
Steps = Annotated[int, Meta(ge=0, le=10**9)]


class Address(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Either names, each of which may be a range, or the `k` pages that best match a query."""

    names: Names = []
    query: str | None = None
    k: Annotated[int, Meta(ge=1, le=100)] = 3


class Faulted(Struct, frozen=True):
    pages: list[Page]
    """In the order of the address, so the best match of a query is first."""
    faults: dict[str, Fault]
    """By page, or by the query if it found none. A page that is not here was a hit."""
    evicted: list[str]
    note: str = ""
    """Why a query was matched by words alone, if it was."""


class Stats(Struct, frozen=True):
    policy: str
    step: int
    phase: int
    thrashing: bool
    window: int
    target: int
    pages: int
    resident: list[str]
    """In the order of the prompt."""
    pinned: list[str]
    resident_tokens: int
    pinned_tokens: int
    working_set_tokens: int
    utilization: float
    hit_rate: float
    effective_hit_rate: float
    fault_rate: float
    pollution: float
    thrash_rate: float
    faults: dict[Fault, int]
    evictions: int
    sent_tokens: int
    safety_events: int


class CtxMap(Syscall[bytes], frozen=True):
    """Of a `value`, or of a `key` of memory."""

    name: Name
    value: Json | None = None
    turns: bool = False
    """Whether the value is a list of messages, which go into a prompt as they are."""
    key: Name | None = None
    domain: Name | None = None
    ring: Ring | None = None
    provenance: Note = ""
    confidence: Confidence = 1
    summary: Note = ""
    importance: Confidence = 0.5
    load: bool = True


class CtxFault(Syscall[bytes], frozen=True):
    address: Address
    missed: bool = False
    whole: bool = False


class CtxPin(Syscall[bytes], frozen=True):
    address: Address
    steps: Steps | None = None


class CtxEvict(Syscall[bytes], frozen=True):
    address: Address
    drop: bool = False


class CtxCompact(Syscall[bytes], frozen=True):
    name: Name
    tokens: Annotated[int, Meta(ge=16, le=100_000)] = 256
    model: Name | None = None
    focus: Annotated[str, Meta(max_length=512)] = ""


class CtxPrefetch(Syscall[bytes], frozen=True):
    address: Address
    confidence: Confidence = 1
    revoke: bool = False
    new_phase: bool = False


class CtxSnapshot(Syscall[bytes], frozen=True):
    pass


class CtxRestore(Syscall[bytes], frozen=True):
    snapshot: Name


class CtxProtect(Syscall[bytes], frozen=True):
    name: Name
    ring: Ring


class CtxStats(Syscall[bytes], frozen=True):
    last_steps: Annotated[int, Meta(ge=0, le=100)] | None = None


class Sequel(Prompt, frozen=True):
    """What follows the resident pages in a prompt, which may be no message at all."""

    messages: Annotated[list[Message], Meta(max_length=MAX_MESSAGES)] = []


class CtxInfer(Syscall[Reply], frozen=True):
    prompt: Sequel
    model: Name = "default"
    stream: bool = False


TABLE = {
    "ctx_map": Row(CtxMap, None, "core"),
    "ctx_fault": Row(CtxFault, None, "fast path"),
    "ctx_pin": Row(CtxPin, None, "fast path"),
    "ctx_evict": Row(CtxEvict, None, "fast path"),
    "ctx_compact": Row(CtxCompact, None, "fast path", cancellable=True),
    "ctx_prefetch": Row(CtxPrefetch, None, "fast path"),
    "ctx_snapshot": Row(CtxSnapshot, None, "core"),
    "ctx_restore": Row(CtxRestore, None, "core"),
    "ctx_protect": Row(CtxProtect, None, "fast path"),
    "ctx_stats": Row(CtxStats, None, "fast path"),
    "ctx_infer": Row(CtxInfer, "infer", "fast path", cancellable=True),
}
