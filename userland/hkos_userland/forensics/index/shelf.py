"""Full chunks, kept in SQLite. No fault here is an error: what is not found is scanned again."""

import os
import sqlite3
import sys
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from zlib import crc32

from msgspec import msgpack

from hkos.home import Home
from hkos_userland.forensics.index.chunk import Column, Span

FILE = "records-1.sqlite"
"""A new layout takes a new name."""
PATIENCE_S = 1

_TABLE = """CREATE TABLE IF NOT EXISTS parts
    (name TEXT, start INTEGER, data BLOB, checksum INTEGER, PRIMARY KEY (name, start))"""
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL)


class Shelf:
    def __init__(self, home: Home) -> None:
        self._path = home.index / FILE
        # What root made in another's folder, its owner could not replace.
        self._mine = home.root.stat().st_uid == os.geteuid()

    def spans(self) -> dict[int, Span]:
        """By the number of records before each."""
        rows = self._read("SELECT start, data, checksum FROM parts WHERE name = 'span'")
        sound = (data for _, data, checksum in rows if _holds(data, checksum, "span", b""))
        spans = (msgpack.decode(data, type=Span) for data in sound)
        return {span.start.length: span for span in spans}

    def column(self, span: Span, name: str) -> Column | None:
        query = "SELECT start, data, checksum FROM parts WHERE name = ? AND start = ?"
        for _, data, checksum in self._read(query, name, span.start.length):
            if _holds(data, checksum, name, _owner(span)):
                return array("Q", data)
        return None

    def put(self, span: Span, columns: dict[str, Column]) -> bool:
        parts = [(name, array("Q", each).tobytes(), _owner(span)) for name, each in columns.items()]
        parts.append(("span", msgpack.encode(span), b""))
        start = span.start.length
        rows = [(name, start, data, _checksum(data, name, owner)) for name, data, owner in parts]
        return self._write("REPLACE INTO parts VALUES (?, ?, ?, ?)", rows)

    def drop(self, starts: Iterable[int]) -> None:
        if rows := [(start,) for start in starts]:
            self._write("DELETE FROM parts WHERE start = ?", rows)

    def _read(self, query: str, *values: object) -> list[tuple[int, bytes, int]]:
        with suppress(sqlite3.Error, ValueError, MemoryError), self._opened("ro") as database:
            return database.execute(query, values).fetchall()
        return []

    def _write(self, statement: str, rows: Iterable[tuple[object, ...]]) -> bool:
        for _ in range(2 * self._mine):
            try:
                self._path.parent.mkdir(0o700, exist_ok=True)
                with self._opened("rwc") as database, database:
                    database.execute("PRAGMA synchronous = OFF")  # The checksums see to crashes.
                    database.execute(_TABLE)
                    database.executemany(statement, rows)
                return True
            except OSError:
                break
            except (sqlite3.Error, ValueError, MemoryError) as error:
                if getattr(error, "sqlite_errorcode", None) in _PASSING:
                    break
                with suppress(OSError):
                    self._path.unlink()
        self._mine = False
        return False

    @contextmanager
    def _opened(self, mode: str) -> Iterator[sqlite3.Connection]:
        """For one statement, so that a slow reader holds no lock, nor a file that was replaced."""
        address = f"{self._path.absolute().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, PATIENCE_S, uri=True)) as database:
            yield database


def _owner(span: Span) -> bytes:
    """Ties a column to its chunk of its log."""
    return span.start.head + span.end.head + sys.byteorder.encode()


def _checksum(data: bytes, name: str, owner: bytes) -> int:
    return crc32(data, crc32(name.encode() + owner))


def _holds(data: object, checksum: object, name: str, owner: bytes) -> bool:
    return isinstance(data, bytes) and _checksum(data, name, owner) == checksum
