"""The log as a power cut would leave it, read as each part reaches the disk."""

from collections import Counter, defaultdict
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, Raw, Struct, json
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.home import Home
from hkos_bench.crashes.simulator.disk import Disk
from hkos_bench.crashes.violation import Violations
from hkos_tcb import snapshots
from hkos_tcb.chain import Corrupt
from hkos_tcb.store import Store
from hkos_tcb.vault import SLOT_BYTES

E = TypeVar("E", bound=ev.Event)


class _Line(Struct):
    hash: str
    record: Raw


_line, _record = json.Decoder(_Line).decode, json.Decoder(ev.Record).decode


class Trail:
    def __init__(self, home: Home, disk: Disk, violations: Violations) -> None:
        self._home, self._disk, self._check = home, disk, violations.check
        self.length, self.head, self._offset = 0, bytes(32), 0
        self._by_kind: dict[type, list[ev.Record]] = defaultdict(list)
        self._by_call: dict[str, list[ev.AnyEvent]] = defaultdict(list)
        self.invoked = Counter[str]()
        """By task."""
        self._folded = snapshots.Snapshot()
        """From the first record, and never from a file."""

    def records(self, kind: type[ev.Event]) -> list[ev.Record]:
        return self._by_kind[kind]

    def events(self, kind: type[E], call: str | None = None) -> list[E]:
        events = self._by_call[call] if call else (r.event for r in self._by_kind[kind])
        return [event for event in events if isinstance(event, kind)]

    def key(self, slot: int) -> bytes:
        return self._safe(self._home.keys, ".keys", slot * SLOT_BYTES)[:SLOT_BYTES]

    def catch_up(self) -> None:
        *lines, _ = self._safe(self._home.audit, ".log", self._offset).split(b"\n")
        if lines:
            keys_end = self._end(self._home.keys, ".keys")
            payloads_end = self._end(self._home.payloads, ".sealed")
        for text in lines:
            try:
                record = self._take(text)
            except DecodeError as error:
                self._check(False, "the log verifies", f"after record {self.length}: {error}")
                return
            for reference in (each for part in record.sealed.values() for each in part):
                slot, offset, size = map(int, reference.split(":")[:3])
                kept = (slot + 1) * SLOT_BYTES <= keys_end and offset + size <= payloads_end
                self._check(kept, "causes first", f"record {self.length} precedes its payload")

    def compare(self) -> None:
        """With what a start would now load. Call it only when all that is written is safe."""
        try:
            state = snapshots.load(store := Store(self._home))
            for record in store.records():
                state.apply(record)
        except Corrupt as error:
            return self._check(False, "the log verifies", str(error))
        whole = (store.chain.length, store.chain.head) == (self.length, self.head)
        self._check(whole, "acknowledged is durable", "records that were on disk are gone")
        # As text, since the order of entries counts too.
        same = json.encode(replace(state, chain=self._folded.chain)) == json.encode(self._folded)
        return self._check(same, "snapshots agree", "one with its tail differs from the whole log")

    def _take(self, text: bytes) -> ev.Record:
        line = _line(text)
        self.length, self._offset = self.length + 1, self._offset + len(text) + 1
        self.head = sha256(self.head + sha256(line.record).digest()).digest()
        self._check(line.hash == self.head.hex(), "the log verifies", f"not at {self.length}")
        record = _record(line.record)
        self._by_kind[type(record.event)].append(record)
        self._by_call[record.call].append(record.event)
        self.invoked[record.task] += isinstance(record.event, ev.Invoked)
        try:
            self._folded.apply(record)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - no start would get past it
            self._check(False, "recovery", f"record {self.length} cannot be applied: {error!r}")
        if isinstance(record.event, ev.TaskEnded | ev.KeyRevoked):
            ended = tuple(f"~{task}/" for task in record.event.tasks)
            left = [key for key in self._folded.ledger.entries if key.startswith(ended)]
            self._check(not left, "erasure", f"{left} did not end with their task")
        return record

    def _segments(self, folder: Path, suffix: str) -> list[tuple[int, bytes]]:
        return [(int(n[:16]), data) for n, data in self._disk.safe(folder) if n.endswith(suffix)]

    def _safe(self, folder: Path, suffix: str, offset: int) -> bytes:
        return b"".join(data[max(0, offset - at) :] for at, data in self._segments(folder, suffix))

    def _end(self, folder: Path, suffix: str) -> int:
        return max((at + len(data) for at, data in self._segments(folder, suffix)), default=0)
