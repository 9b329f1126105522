"""MCP tools that are suspended because their definitions changed."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from hkos.abi import records as ev
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.source import Missing, Source
from hkos_userland.forensics.state import State


class Suspension(Struct, frozen=True):
    tool: str
    digest: str
    accepted: Any
    offered: Any


def waiting(state: State, source: Source) -> Iterator[Suspension]:
    for tool, digest in sorted(state.admission.suspended.items()):
        was, now = (_described(source, tool, d) for d in (state.admission.pinned[tool], digest))
        yield Suspension(tool, digest, was, now)


def _described(source: Source, tool: str, digest: str) -> Any:
    for _, record in source.records(Selection(tool=tool, kinds=("Pinned", "Suspended"))):
        versioned = isinstance(record.event, ev.Pinned | ev.Suspended) and record.event
        if versioned and versioned.digest == digest and "description" in record.sealed:
            return source.payloads(record)["description"]
    return Missing.RETIRED
