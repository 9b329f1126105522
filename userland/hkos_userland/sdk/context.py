"""`task.ctx`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack

from msgspec import json

from hkos.abi.chat import Message
from hkos.abi.errors import Invalid
from hkos.abi.pages import Page
from hkos.abi.syscalls import context as abi
from hkos_userland.sdk.methods import AsyncCalls, Calls, awaitable, blocking
from hkos_userland.sdk.operations import Operation, _json

R = TypeVar("R")

Pages = str | Sequence[str]
"""A name, a range such as `turn/3..9` or `notes/*`, or a list of these."""


class Description(TypedDict, total=False):
    ring: int | None
    provenance: str
    confidence: float
    summary: str
    importance: float
    load: bool


def map(
    name: str,
    value: Any = None,
    *,
    messages: Sequence[Message] | None = None,
    key: str | None = None,
    domain: str | None = None,
    **description: Unpack[Description],
) -> Operation[Page]:
    """Make a page of a JSON `value`, of chat `messages`, or of a `key` of memory."""
    if sum(each is not None for each in (value, messages, key)) != 1:
        raise Invalid("a page is made of exactly one of value, messages and key")
    content = None if key is not None else _json(value if messages is None else messages)
    call = abi.CtxMap(name, content, messages is not None, key, domain, **description)
    return Operation(call, _decoder(Page))


def fault(
    pages: Pages = (),
    *,
    query: str | None = None,
    k: int = 3,
    missed: bool = False,
    whole: bool = False,
) -> Operation[abi.Faulted]:
    """Bring pages into the window, and return them.

    `missed` says that the model asked for them. `whole` undoes their compaction.
    """
    return Operation(abi.CtxFault(_address(pages, query, k), missed, whole), _decoder(abi.Faulted))


def pin(
    pages: Pages = (), *, query: str | None = None, k: int = 3, steps: int | None = None
) -> Operation[list[str]]:
    """Keep pages in every prompt, or in the next `steps`, where 0 unpins. Returns those evicted."""
    return Operation(abi.CtxPin(_address(pages, query, k), steps), _decoder(list[str]))


def evict(
    pages: Pages = (), *, query: str | None = None, k: int = 3, drop: bool = False
) -> Operation[list[str]]:
    """Take pages out of the window, or with `drop` out of the context. Returns those that went."""
    return Operation(abi.CtxEvict(_address(pages, query, k), drop), _decoder(list[str]))


def compact(
    name: str, tokens: int = 256, *, model: str | None = None, focus: str = ""
) -> Operation[Page]:
    """Let a summary stand for a page in prompts: an extract, or else what `model` writes."""
    return Operation(abi.CtxCompact(name, tokens, model, focus), _decoder(Page))


def prefetch(
    pages: Pages = (),
    *,
    query: str | None = None,
    k: int = 3,
    confidence: float = 1,
    revoke: bool = False,
    new_phase: bool = False,
) -> Operation[list[str]]:
    """Bring pages into free room, on a guess. Returns those that are resident now.

    `revoke` first takes back earlier guesses that were not used.
    """
    call = abi.CtxPrefetch(_address(pages, query, k), confidence, revoke, new_phase)
    return Operation(call, _decoder(list[str]))


def snapshot() -> Operation[str]:
    """Save the context in the agent's memory. Returns the key, which `restore` takes."""
    return Operation(abi.CtxSnapshot(), _decoder(str))


def restore(snapshot: str) -> Operation[list[str]]:
    """Go back to a snapshot. Returns its pages that are left out, since this task may not read
    their keys."""
    return Operation(abi.CtxRestore(snapshot), _decoder(list[str]))


def protect(name: str, ring: int) -> Operation[Page]:
    """Move a page to ring 1 or 2, or to ring 3, which labels it untrusted for good."""
    return Operation(abi.CtxProtect(name, ring), _decoder(Page))


def stats(last_steps: int | None = None) -> Operation[abi.Stats]:
    """What is resident, and how paging has gone: in all, or over the last few prompts."""
    return Operation(abi.CtxStats(last_steps), _decoder(abi.Stats))


def _decoder(kind: type[R]) -> Callable[[bytes], R]:
    return partial(json.decode, type=kind)


def _address(pages: Pages, query: str | None, k: int) -> abi.Address:
    return abi.Address([pages] if isinstance(pages, str) else list(pages), query, k)


class Context(Calls):
    map = blocking(map)
    fault = blocking(fault)
    pin = blocking(pin)
    evict = blocking(evict)
    compact = blocking(compact)
    prefetch = blocking(prefetch)
    snapshot = blocking(snapshot)
    restore = blocking(restore)
    protect = blocking(protect)
    stats = blocking(stats)


class AsyncContext(AsyncCalls):
    map = awaitable(map)
    fault = awaitable(fault)
    pin = awaitable(pin)
    evict = awaitable(evict)
    compact = awaitable(compact)
    prefetch = awaitable(prefetch)
    snapshot = awaitable(snapshot)
    restore = awaitable(restore)
    protect = awaitable(protect)
    stats = awaitable(stats)
