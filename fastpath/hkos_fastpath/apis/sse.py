"""Frames server-sent events."""

from collections.abc import Iterable

from msgspec import json

from hkos_fastpath.apis.decoding import Json


def frame(data: bytes) -> bytes:
    return b"data: %b\n\n" % data.replace(b"\n", b"\ndata: ")


def named(events: Iterable[Json]) -> bytes:
    """Events that are named after their `type`."""
    # A line break in a name would let a backend write an event that nobody has read.
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (b"".join(event["type"].encode().split()), json.encode(event))
        for event in events
    )
