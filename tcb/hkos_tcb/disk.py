"""Durable bytes. Every write of the core's goes through here."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

SEGMENT_BYTES = 64 << 20


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, content: bytes) -> None:
    """After a crash, `path` holds either what it did or all of `content`."""
    draft = path.with_suffix(".new")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


class Segments:
    """One append-only stream, kept as files that are each named for the offset of its start."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self.starts = sorted(int(p.stem) for p in folder.glob(f"{'[0-9]' * 16}{suffix}"))
        self.size = sum(s + self.path(s).stat().st_size for s in self.starts[-1:])
        self._descriptor: int | None = None

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        for start in self.starts[self._holding(offset) :]:
            with self.path(start).open("rb") as file:
                file.seek(max(0, offset - start))
                for line in file:
                    yield line
                    if not line.endswith(b"\n"):  # A live writer may be about to finish it.
                        break

    def read(self, offset: int, size: int) -> bytes:
        start = self.starts[self._holding(offset)] if self.starts else 0
        with self.path(start).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset - start)

    def wipe(self, offset: int, size: int) -> None:
        with self.path(start := self.starts[self._holding(offset)]).open("r+b") as file:
            os.pwrite(file.fileno(), bytes(size), offset - start)
            os.fsync(file.fileno())

    def trim(self, torn_bytes: int) -> None:
        """Cut off what a crash left half written, and make sure that the rest is on disk."""
        self.size -= torn_bytes
        for start in self.starts[-1:]:
            os.truncate(self.path(start), self.size - start)
            sync(self.path(start))

    def append(self, data: bytes) -> None:
        """Returns once `data` is on disk. It never straddles two files. No data closes a file."""
        if not self.starts or self.size - self.starts[-1] >= (SEGMENT_BYTES if data else 1):
            self.close()
            self.starts.append(self.size)
        if self._descriptor is None:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_DSYNC
            self._descriptor = os.open(self.path(self.starts[-1]), flags, 0o600)
            sync(self._folder)
        self.size += len(data)
        while data:
            data = data[os.write(self._descriptor, data) :]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def path(self, start: int) -> Path:
        return self._folder / f"{start:016}{self._suffix}"

    def _holding(self, offset: int) -> int:
        return max(0, bisect_right(self.starts, offset) - 1)
