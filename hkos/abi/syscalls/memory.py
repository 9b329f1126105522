"""The calls of `task.memory`. Each answers with JSON, since a value may not fit in msgpack."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from hkos.abi.pages import Confidence, Kind, Note, Page, Tags
from hkos.abi.syscalls.base import Count, Json, Name, Row, Syscall

MAX_PAGES = 1000
WORKING_S = 86_400
"""How long working memory lasts, unless it is given a `ttl`."""

Prefix = Annotated[str, Meta(max_length=512)]
Limit = Annotated[int, Meta(ge=1, le=MAX_PAGES)]
Seconds = Annotated[float, Meta(gt=0, le=4e9)]
Instant = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Results(Struct, frozen=True):
    pages: list[Page]
    """Best first."""
    vectors: bool = False
    """Whether meaning counted, as well as words."""
    note: str = ""
    """Why it did not, or what else fell short."""


class Store(Syscall[bytes], frozen=True, kw_only=True):
    value: Json
    tags: Tags = []
    summary: Note = ""
    provenance: Note = ""
    confidence: Confidence = 1
    ttl: Seconds | None = None


class MemPut(Store, frozen=True, kw_only=True):
    key: Name
    kind: Kind | None = None
    if_version: Count | None = None


class MemAppend(Store, frozen=True, kw_only=True):
    prefix: Annotated[str, Meta(max_length=448)] = "episodes/"

    @property
    def key(self) -> str:
        """As much of it as is known when the gate checks the right. The core checks the whole."""
        return self.prefix


class MemDelete(Syscall[bytes], frozen=True):
    key: Name
    if_version: Count | None = None


class MemGet(Syscall[bytes], frozen=True):
    key: Name
    domain: Name | None = None


class MemHistory(MemGet, frozen=True):
    before: Count | None = None
    limit: Limit = 100


class Browse(Syscall[bytes], frozen=True, kw_only=True):
    prefix: Prefix = ""
    domain: Name | None = None
    kind: Kind | None = None
    tags: Tags = []
    since_ns: Instant | None = None
    until_ns: Instant | None = None
    trusted_only: bool = False


class MemList(Browse, frozen=True, kw_only=True):
    after: Prefix = ""
    limit: Limit = 100


class MemSearch(Browse, frozen=True, kw_only=True):
    query: str
    k: Limit = 10


TABLE = {
    "mem_put": Row(MemPut, "write", "core"),
    "mem_append": Row(MemAppend, "write", "core"),
    "mem_delete": Row(MemDelete, "write", "core"),
    "mem_get": Row(MemGet, "read", "fast path"),
    "mem_history": Row(MemHistory, "read", "core"),
    "mem_list": Row(MemList, None, "core", cancellable=True),
    "mem_search": Row(MemSearch, None, "fast path", cancellable=True),
}
TOOLS: dict[str, type[Syscall[Any]]] = {
    name.replace("mem_", "memory_"): row.type for name, row in TABLE.items()
}
"""The same calls, by their names as tools."""
