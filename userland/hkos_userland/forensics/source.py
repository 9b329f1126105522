"""What a question is asked of: a state folder, or a bundle that was exported from one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import json

from hkos.abi.errors import Invalid
from hkos.abi.records import Record
from hkos_tcb.chain import Checkpoint as Checkpoint
from hkos_userland.forensics.selection import ALL, Numbered, Selection
from hkos_userland.forensics.state import State


class Missing(StrEnum):
    """Stands for a payload that is gone. Test with `isinstance`: an agent may say the same."""

    ERASED = "(erased)"
    ABSENT = "(not in this bundle)"
    RETIRED = "(retired)"
    LOCKED = "(its key is not here)"


class Gone(Exception):
    def __init__(self, marker: Missing) -> None:
        self.marker = marker


class Source(ABC):
    whole = True
    """Whether it has the records of all tasks."""

    @abstractmethod
    def records(self, selection: Selection = ALL) -> Iterator[Numbered]:
        """In order, each with its number."""

    @abstractmethod
    def plain(self, reference: str) -> bytes:
        """A payload's exact bytes. Raises `Gone` if it was erased or left out."""

    @abstractmethod
    def state(self, at: int | None = None) -> State:
        """As it stood after record `at` (0: at its start), or the last. The caller's to change."""

    @abstractmethod
    def checkpoint(self) -> Checkpoint: ...

    def retired(self) -> int:
        """How many records have left its head."""
        return 0

    def last_by(self, at_ns: int) -> int:
        """The number of the last record before any that is later than `at_ns`."""
        for seq, record in self.records(Selection(since_ns=at_ns + 1)):
            if seq == self.retired() + 1:
                began = datetime.fromtimestamp(record.at_ns / 1e9).isoformat(" ", "seconds")
                raise Invalid(f"that is before the log begins, with record {seq} at {began}")
            return seq - 1
        signed = Selection(first=self.checkpoint().length)
        return max((seq for seq, _ in self.records(signed)), default=signed.first or 0)

    def payloads(self, record: Record) -> dict[str, Any]:
        """The record's payloads, opened. Only a prompt, as sent or as shown, has several parts."""
        opened = {name: list(map(self.payload, parts)) for name, parts in record.sealed.items()}
        return {name: p if name in ("prompt", "shown") else p[0] for name, p in opened.items()}

    def payload(self, reference: str) -> Any:
        try:
            plain = self.plain(reference)
        except Gone as gone:
            return gone.marker
        try:
            return json.decode(plain)
        except (ValueError, RecursionError):
            # A call that was refused for being malformed is kept as it came.
            return plain.decode(errors="replace")
