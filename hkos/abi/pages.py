"""The page: one entry of the ledger, whether it lies in memory or is mapped into a context.

The core knows an entry's key, version, labels, writer and expiry. The rest is its `About`, which
is sealed beside the value under the same key, and so is erased with it.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, json

from hkos.abi.core import Value
from hkos.abi.tasks import UNTRUSTED

Kind = Literal["working", "episodic", "procedural"]
Ring = Annotated[int, Meta(ge=0, le=3)]
"""0 is the rules, 1 the agent's goal and plan, 2 the user's data, and 3 whatever is untrusted."""
Confidence = Annotated[float, Meta(ge=0, le=1)]
Tag = Annotated[str, Meta(min_length=1, max_length=128)]
Tags = Annotated[list[Tag], Meta(max_length=64)]
Note = Annotated[str, Meta(max_length=4096)]


class About(Struct, frozen=True, omit_defaults=True):
    """Stored, so fields may be added and never renamed."""

    kind: Kind | None = None
    tags: Tags = []
    ring: Ring | None = None
    provenance: Note = ""
    """Where its writer says that it came from."""
    confidence: Confidence = 1
    summary: Note = ""
    kernel: dict[str, Raw] = {}
    """What a part of the kernel keeps with it, under that part's name. No agent sets or sees it."""

    @property
    def words(self) -> list[str]:
        """What its writer chose to say, besides the value."""
        return [*filter(None, (self.summary, self.provenance, *self.tags))]


class Page(Struct, frozen=True):
    key: str
    value: Any
    version: int
    tokens: int
    ring: int
    labels: list[str]
    provenance: str
    confidence: float
    summary: str
    kind: Kind | None
    tags: list[str]
    writer: str
    """The task that wrote this version."""
    written_ns: int
    expires_ns: int | None
    deleted: bool = False
    """This version emptied the key."""

    @property
    def tainted(self) -> bool:
        return UNTRUSTED in self.labels


def about(entry: Value) -> About:
    return json.decode(entry.about, type=About) if entry.about else About()


def page(key: str, entry: Value, tokens: int) -> Page:
    """`key` is as the agent says it."""
    said = about(entry)
    usual_ring = 3 if UNTRUSTED in entry.labels else 1 if said.kind == "procedural" else 2
    return Page(
        key=key,
        value=json.decode(entry.json or b"null"),
        version=entry.version,
        tokens=tokens,
        ring=usual_ring if said.ring is None else said.ring,
        labels=list(entry.labels),
        provenance=said.provenance,
        confidence=said.confidence,
        summary=said.summary,
        kind=said.kind,
        tags=said.tags,
        writer=entry.writer,
        written_ns=entry.at_ns,
        expires_ns=entry.expires_ns or None,
        deleted=entry.json is None,
    )
