"""A disk that keeps only what was synced.

The kernel writes real files, which play the page cache. This intercepts the calls that make them
durable, and remembers each file's bytes and each folder's names as of its last sync. A power cut
rewrites the files: whatever was not synced is kept, dropped or torn.
"""

import errno
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import close, open, write  # The real ones, whatever `os` has later.
from pathlib import Path
from typing import Any

from hkos_bench.crashes.simulator.clock import Clock, Killed, Process

SECTOR_BYTES = 512


@dataclass
class File:
    descriptor: int
    """Held open, so that no other file gets its inode."""
    synced: bytes = b""

    def cached(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)


class Disk:
    def __init__(self, clock: Clock, folders: list[Path], counts: Counter[str]) -> None:
        self._clock, self._random, self._counts = clock, clock.random, counts
        self.full = False
        self.on_sync: Callable[[str], None] = lambda _: None
        """Called before and after each sync, with what is synced. It may kill the caller."""
        self._folders = {folder.stat().st_ino: folder for folder in folders}
        self._names: dict[Path, dict[str, File]] = {folder: {} for folder in folders}
        self._files: dict[int, File] = {}
        self._open: dict[int, tuple[Process, bool]] = {}
        """By descriptor: whose it is, and whether its writes are synchronous."""

    def calls(self) -> dict[str, Callable[..., Any]]:
        """To take the place of those in `os`."""
        syncs = dict.fromkeys(("fsync", "fdatasync"), self._sync)
        return {"open": self._opened, "close": self._closed, "write": self._write, **syncs}

    def safe(self, folder: Path) -> list[tuple[str, bytes]]:
        """The files that are sure to outlast a power cut, by name."""
        return [(name, file.synced) for name, file in sorted(self._names[folder].items())]

    def cut_power(self) -> None:
        for folder, synced in self._names.items():
            cached, left = self._list(folder), dict[str, bytes | None]()
            for name in sorted(synced.keys() | cached.keys()):
                file = cached.get(name)
                if file is not synced.get(name) and self._random.random() < 0.5:
                    self._counts["names_dropped"] += 1
                    file = synced.get(name)
                if file and file is cached.get(name) and file.cached() == file.synced:
                    continue
                left[name] = self._remains(file) if file else None
            for name, content in left.items():
                (folder / name).unlink(missing_ok=True)
                if content is not None:
                    (folder / name).write_bytes(content)
                    self._file(folder / name).synced = content
            self._names[folder] = self._list(folder)

    def release(self) -> None:
        for file in self._files.values():
            close(file.descriptor)

    def _remains(self, file: File) -> bytes:
        """A sector is written whole or not at all, and a file grows only over written data."""
        old, new = file.synced, file.cached()
        fate = self._random.choice(("kept", "dropped", "torn"))
        self._counts[f"writes_{fate}"] += old != new
        if fate != "torn":
            return new if fate == "kept" else old
        size = self._random.randint(*sorted((len(old), len(new))))
        versions = new + old[len(new) :], old + new[len(old) :]
        sectors = range(0, size, SECTOR_BYTES)
        return b"".join(self._random.choice(versions)[n : n + SECTOR_BYTES] for n in sectors)[:size]

    def _list(self, folder: Path) -> dict[str, File]:
        return {e.name: self._files.get(e.inode()) or self._file(e) for e in os.scandir(folder)}

    def _file(self, path: os.PathLike[str] | str) -> File:
        if (inode := Path(path).stat().st_ino) not in self._files:
            self._files[inode] = File(open(path, os.O_RDONLY))
        return self._files[inode]

    def _opened(self, path: Any, flags: int, *mode: int, **options: Any) -> int:
        if (process := self._caller()) is None:
            return open(path, flags, *mode, **options)
        descriptor = open(path, flags & ~os.O_SYNC, *mode, **options)
        self._open[descriptor] = process, bool(flags & os.O_DSYNC)
        process.on_death.append(partial(self._close_all, process))
        return descriptor

    def _closed(self, descriptor: int) -> None:
        # A dead process unwinds after its descriptors are closed.
        process = self._clock.running
        if self._open.pop(descriptor, None) or not process or process.alive:
            close(descriptor)

    def _close_all(self, process: Process) -> None:
        for descriptor in [d for d, (owner, _) in self._open.items() if owner is process]:
            del self._open[descriptor]
            close(descriptor)

    def _write(self, descriptor: int, data: bytes) -> int:
        if not (self._caller() and descriptor in self._open):
            return write(descriptor, data)
        if self.full and self._random.random() < 0.5:
            raise _no_space()
        if self.full or self._random.random() < 0.02:  # A write may always be short.
            data = data[: self._random.randint(1, len(data))]
        written = write(descriptor, data)
        if self._open[descriptor][1]:
            self._sync(descriptor)
        return written

    def _sync(self, descriptor: int) -> None:
        self._caller()
        inode, path = os.fstat(descriptor).st_ino, f"/proc/self/fd/{descriptor}"
        folder, name = self._folders.get(inode), Path(path).readlink()
        what = f"{name.parent.name}/*{name.suffix}"
        if name.is_dir():
            what = f"{name.name if folder else '.'}/"
        self.on_sync(what)
        self._caller()
        if folder:
            self._names[folder] = self._list(folder)
        elif not what.endswith("/"):
            file = self._file(path)
            if len(cached := file.cached()) > len(file.synced) and self.full:
                raise _no_space()
            file.synced = cached
        self.on_sync(what)
        self._caller()

    def _caller(self) -> Process | None:
        if (process := self._clock.running) and not process.alive:
            raise Killed
        return process


def _no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
