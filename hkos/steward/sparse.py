"""Files with holes. A payload is found by its offset, so those that stay must not move."""

import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hkos_tcb import disk

CHUNK_BYTES, BLOCK_BYTES = 1 << 20, 4096

Span = tuple[int, int]
Piece = tuple[int, bytes]
"""An offset, and what lies there."""


def pieces(path: Path, spans: Iterable[Span] | None = None) -> Iterator[Piece]:
    """What the file holds within `spans`, or in all, passing over its holes."""
    with path.open("rb", buffering=0) as file:
        for at, end in [(0, path.stat().st_size)] if spans is None else spans:
            while (at := _seek(file.fileno(), at, os.SEEK_DATA, end)) < end:
                stop = min(_seek(file.fileno(), at, os.SEEK_HOLE, end), at + CHUNK_BYTES)
                yield at, os.pread(file.fileno(), stop - at, at)
                at = stop


def write(path: Path, size: int, content: Iterable[Piece]) -> None:
    """After a crash, `path` is as it was, or whole. What `content` leaves out reads as zeros."""
    draft = path.with_suffix(".new")
    try:
        with draft.open("wb") as file:
            for offset, data in content:
                for at in range(0, len(data), BLOCK_BYTES):
                    if not is_blank(block := data[at : at + BLOCK_BYTES]):
                        if file.tell() != offset + at:
                            file.seek(offset + at)
                        file.write(block)
            file.truncate(size)
        disk.sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    disk.sync(path.parent)


def is_blank(data: bytes) -> bool:
    return data == bytes(len(data))


def gaps(spans: Iterable[Span], size: int) -> Iterator[Span]:
    """What sorted `spans` leave uncovered."""
    reached = 0
    for start, end in (*spans, (size, size)):
        if reached < start:
            yield reached, start
        reached = max(reached, end)


def _seek(descriptor: int, offset: int, whence: int, end: int) -> int:
    try:
        return min(os.lseek(descriptor, offset, whence), end)
    except OSError as error:
        if error.errno != errno.ENXIO:  # Only holes are left.
            raise
        return end
