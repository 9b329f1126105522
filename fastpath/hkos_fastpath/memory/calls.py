"""What search is asked, and what it asks."""

from msgspec import Struct

from hkos.abi.core import Call
from hkos.abi.pages import Kind
from hkos_fastpath.calls import ToContext

MAX_HITS, MAX_QUERY_CHARS = 1000, 32_768
VECTOR = "vector"
"""The name in `About.kernel` under which an entry keeps what `Embed` gave."""


class Filters(Struct, frozen=True, omit_defaults=True):
    kinds: list[Kind] = []
    """Any of these."""
    tags: list[str] = []
    """All of these."""
    since_ns: int | None = None
    until_ns: int | None = None
    """Written at or after `since_ns`, and before this."""
    trusted_only: bool = False


class Hit(Struct, frozen=True, array_like=True):
    key: str
    version: int
    score: float
    """Above 0 and at most 1. It orders the hits of one search, and means nothing beyond it."""


class Found(Struct, frozen=True):
    hits: list[Hit]
    """Best first."""
    vectors: bool
    """Whether meaning counted, as well as words."""
    note: str = ""
    """Why not, or else how many entries have no vector yet. It is fit for an agent to read."""


class Search(ToContext[Found], frozen=True):
    """Keys are the ledger's. No hit has been read: the gate does that, to record and label it."""

    cancellable = True
    call: str
    task: str
    domain: str
    query: str
    k: int
    within: list[str]
    """Prefixes, each at least a namespace: `DOMAIN/AGENT/`, `DOMAIN/shared/` or `~ROOT/`."""
    readable: list[str]
    """The resources of the task's read capabilities, and its scratch followed by `*`."""
    filters: Filters = Filters()
    alike: bool = False
    """Whether to leave out what shares no word with the query and is far from it in meaning."""


class Embed(ToContext[bytes | None], frozen=True):
    """JSON for `About.kernel[VECTOR]`, or None if it cannot be had promptly. It never refuses."""

    domain: str
    json: bytes
    summary: str = ""


class Vectorize(Call[list[list[float]]], frozen=True):
    """It waits for a model that is loading."""

    service = "inference"
    cancellable = True
    domain: str
    texts: list[str]
    priority: int
