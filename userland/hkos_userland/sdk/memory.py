"""`task.memory`. docs/memory.md says what each call promises."""

from typing import Any, TypedDict, Unpack

from msgspec import json

from hkos.abi.pages import Kind, Page
from hkos.abi.syscalls import memory
from hkos_userland.sdk.methods import AsyncCalls, Calls, awaitable, blocking
from hkos_userland.sdk.operations import Operation, _json

_page = json.Decoder(Page).decode
_results = json.Decoder(memory.Results).decode


class Details(TypedDict, total=False):
    tags: list[str]
    summary: str
    provenance: str
    confidence: float
    ttl: float | None
    """Seconds until it expires."""


class Filters(TypedDict, total=False):
    domain: str | None
    """Another domain, which shares keys with this one."""
    kind: Kind | None
    tags: list[str]
    """It must have them all."""
    since_ns: int | None
    until_ns: int | None
    trusted_only: bool
    """Pass over what is untrusted, so that the task does not take that label."""


def put(
    key: str,
    value: Any,
    *,
    kind: Kind | None = None,
    if_version: int | None = None,
    **details: Unpack[Details],
) -> Operation[Page]:
    """Store a JSON value, durably. With `if_version`, only if the key is at that version.

    A working entry expires after a day, unless `ttl` says otherwise. An episodic one replaces
    nothing, unless `if_version` is given. A procedural one is part of the agent's plan.
    """
    call = memory.MemPut(key=key, value=_json(value), kind=kind, if_version=if_version, **details)
    return Operation(call, _page)


def append(value: Any, *, prefix: str = "episodes/", **details: Unpack[Details]) -> Operation[Page]:
    """Store an episodic entry under a new key. Such keys sort by time."""
    return Operation(memory.MemAppend(value=_json(value), prefix=prefix, **details), _page)


def delete(key: str, *, if_version: int | None = None) -> Operation[Page]:
    """Empty a key. Its history stays, and ends with the page that this returns."""
    return Operation(memory.MemDelete(key, if_version), _page)


def history(
    key: str, *, before: int | None = None, limit: int = 100, domain: str | None = None
) -> Operation[list[Page]]:
    """The versions of `key` that are kept, newest first, from below the version `before`."""
    return Operation(memory.MemHistory(key, domain, before, limit), _pages)


def listing(
    prefix: str = "", *, after: str = "", limit: int = 100, **filters: Unpack[Filters]
) -> Operation[list[Page]]:
    """Pages in the order of their keys. Pass the last key as `after`, until none comes."""
    return Operation(memory.MemList(prefix=prefix, after=after, limit=limit, **filters), _pages)


def search(
    query: str, k: int = 10, *, prefix: str = "", **filters: Unpack[Filters]
) -> Operation[memory.Results]:
    """The `k` pages that best match `query`, by words and, if `vectors` is true, by meaning."""
    return Operation(memory.MemSearch(query=query, k=k, prefix=prefix, **filters), _results)


def _pages(answer: bytes) -> list[Page]:
    return _results(answer).pages


class Memory(Calls):
    put = blocking(put)
    append = blocking(append)
    delete = blocking(delete)
    history = blocking(history)
    list = blocking(listing)
    search = blocking(search)

    def get(self, key: str, *, domain: str | None = None) -> Page | None:
        """The page under `key`, or None. `domain` names another domain that shares it."""
        return self._line.get(key, domain, self._task)


class AsyncMemory(AsyncCalls):
    put = awaitable(put)
    append = awaitable(append)
    delete = awaitable(delete)
    history = awaitable(history)
    list = awaitable(listing)
    search = awaitable(search)

    async def get(self, key: str, *, domain: str | None = None) -> Page | None:
        """The page under `key`, or None. `domain` names another domain that shares it."""
        return await self._line.get(key, domain, self._task)
