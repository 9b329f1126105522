"""Checks a whole log in one pass, holding one record at a time. It trusts no index."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import file_digest
from itertools import pairwise
from pathlib import Path

from msgspec import DecodeError, Struct, json

from hkos.abi import records as ev
from hkos.home import Home
from hkos_tcb import vault
from hkos_tcb.chain import Chain, Checkpoint, Corrupt, check_signature
from hkos_tcb.disk import Segments
from hkos_tcb.store import Store
from hkos_userland.forensics.beginning import beginning


class Verified(Struct, frozen=True):
    records: int
    first: int
    """Those before it were retired, and are not checked."""
    archived: int
    unsigned: int
    """Records after the newest checkpoint. A cut among these would go unseen."""
    torn_bytes: int
    witness: str
    witnesses: dict[str, int]
    """All that were used, with the number of records that each has signed."""
    rotations: int
    """How many keys were believed on the word of an older one."""
    payloads: int | None
    erased: int | None


class _Event(Struct):
    """All that matters here of any event, so that those of a later release verify too."""

    type: str


class _Outline(Struct):
    event: _Event
    sealed: ev.Sealed = {}


_outline = json.Decoder(_Outline).decode
_HEEDED = {kind.__name__ for kind in (ev.Rotated, ev.Retired, ev.Erased)}


class _Joined(Segments):
    """A stream whose files lie in two folders. Of two with one name, that of `over` counts."""

    def __init__(self, over: Segments, under: Segments) -> None:
        self._paths = {s: part.path(s) for part in (under, over) for s in part.starts}
        self.starts, self.size = sorted(self._paths), max(over.size, under.size)

    def path(self, start: int) -> Path:
        return self._paths.get(start, Path(os.devnull))


def verify(
    home: Home,
    witness: Path | None = None,
    key: Path | None = None,
    *,
    payloads: bool = False,
    archive: Path | None = None,
    others: Mapping[str, Checkpoint] = {},
    any_key: bool = False,
) -> Verified:
    """Raises `Corrupt`, naming the first record that is wrong. `others` are further witnesses.

    With `any_key`, one that was rotated out may sign, as it does after a rotation was cut off.
    """
    store = Store(home, witness, key)
    # The checkpoints first: a live log only grows past them.
    points = {str(store.witness): _checkpoint(store.witness)}
    check, log = _Pass(_text(store.public_key).split()), store.segments()
    kept_from = log.starts[0] if log.starts else 0
    if payloads:
        check.vault = vault.Vault(home)
    if archive:
        log = _Joined(log, Store(Home(archive)).segments())
        if log.starts and log.starts[0]:
            raise Corrupt(f"{archive} lacks the segments before {log.path(log.starts[0]).name}")
        if check.vault:
            # A file that is kept may have been thinned, and the archive's is whole.
            whole = vault.Vault(Home(archive)).payloads
            check.vault.payloads = _Joined(whole, check.vault.payloads)

    chain, snapshot = beginning(home, log)
    if points[str(store.witness)].length < (base := chain.length):
        raise Corrupt(
            f"the checkpoint is of records that were retired, up to {base}; add --archive"
        )
    if snapshot and witness:  # It may be older than the record that retired them.
        points[str(Store(home).witness)] = _checkpoint(Store(home).witness)
    points |= {name: point for name, point in others.items() if point.length >= base}
    signed, archived = max(point.length for point in points.values()), 0
    for record in _follow(chain, log, points):
        archived += chain.offset <= kept_from
        check.read(chain.length, record, chain.length <= signed)

    for name, point in points.items():
        check.signature(point, "checkpoint", name)
    if not any_key:
        check.signer({name: point for name, point in points.items() if point.length == signed})
    if snapshot:
        check.snapshot(snapshot, base)
    check.erasures()
    return Verified(
        records=chain.length,
        first=base + 1,
        archived=archived,
        unsigned=chain.length - signed,
        torn_bytes=chain.torn_bytes,
        witness=str(store.witness),
        witnesses={name: point.length for name, point in points.items()},
        rotations=check.rotations,
        payloads=check.opened if payloads else None,
        erased=check.erased if payloads else None,
    )


def _follow(chain: Chain, log: Segments, points: dict[str, Checkpoint]) -> Iterator[bytes]:
    newest = max(points.values(), key=lambda point: point.length)
    lengths = {point.length for point in points.values()}

    def compare() -> None:
        for name, point in points.items():
            if point.length == chain.length and point.head != chain.head.hex():
                raise Corrupt(f"record {chain.length} is not the one that {name} signed")

    compare()
    for record in chain.follow(log.lines(chain.offset), newest):
        if chain.length in lengths:
            compare()
        yield record
    for start, following in pairwise(log.starts):
        if start + log.path(start).stat().st_size != following:
            raise Corrupt(f"{log.path(following).name} is not named for its place in the log")


class _Pass:
    """What the records say of keys, retirement and erasure."""

    def __init__(self, keys: list[str]) -> None:
        self.vault: vault.Vault | None = None
        self.rotations = self.opened = self.erased = 0
        self._keys, self._retired = keys, 0
        self._pending: set[str] = set()
        """Keys that take over only after the newest checkpoint."""
        self._unexplained: dict[int, int] = {}
        """Destroyed slots that no record has named yet, with a record that needs each."""
        self._named: set[int] = set()

    def read(self, seq: int, record: bytes, signed: bool) -> None:
        try:
            outline = _outline(record)
            if outline.event.type in _HEEDED:
                self._heed(json.decode(record, type=ev.Record).event, signed)
        except DecodeError as error:
            raise Corrupt(f"record {seq} is malformed: {error}") from None
        if self.vault:
            for parts in outline.sealed.values():
                for reference in parts:
                    self._open(self.vault, seq, reference)

    def signature(self, point: Checkpoint, kind: str, name: object) -> None:
        try:
            check_signature(self._keys, point, kind)
        except Corrupt as error:
            raise Corrupt(f"{name}: {error}") from None

    def signer(self, newest: Mapping[str, Checkpoint]) -> None:
        """Older checkpoints need no such check, since the newest vouches for all before it."""
        current = [key for key in self._keys if key not in self._pending][-1:] or self._keys
        for point in newest.values():
            with suppress(Corrupt):
                check_signature(current, point)
                return
        raise Corrupt(
            f"{min(newest)} is signed by a key that was rotated out. If a crash cut that rotation"
            " off, run hkos audit rotate again; if not, someone else has used the old key"
        )

    def snapshot(self, path: Path, length: int) -> None:
        with path.open("rb") as file, suppress(DecodeError):
            seal = json.decode(file.readline(), type=Checkpoint)
            if (seal.length, seal.head) == (length, file_digest(file, "sha256").hexdigest()):
                self.signature(seal, "snapshot", path)
                if self._retired < length:
                    raise Corrupt(f"records 1 to {length} are gone, and no record retires them")
                return
        raise Corrupt(f"{path}, which stands for records 1 to {length}, is not what was signed")

    def erasures(self) -> None:
        for slot, seq in self._unexplained.items():
            raise Corrupt(f"record {seq}: key {slot} is destroyed, and no record erases it")

    def _heed(self, event: ev.AnyEvent, signed: bool) -> None:
        match event:
            case ev.Rotated(key=key, endorsement=signature):
                if not signed:
                    self._pending.add(key)
                if key not in self._keys:
                    word = Checkpoint(ev.FORMAT, 0, key, signature)
                    with suppress(Corrupt):  # It may be from before the key that was given.
                        check_signature(self._keys[-1:], word, "key")
                        self._keys.append(key)
                        self.rotations += 1
            case ev.Retired(length=length) if signed:  # Anyone can add a record that is not.
                self._retired = max(self._retired, length)
            case ev.Erased(slots=slots) if self.vault:
                self._named.update(slots)
                for slot in slots:
                    self._unexplained.pop(slot, None)

    def _open(self, sealed: vault.Vault, seq: int, reference: str) -> None:
        try:
            sealed.unseal(reference)
            self.opened += 1
        except vault.Erased:
            self.erased += 1
            if (slot := ev.slot_of(reference)) not in self._named:
                self._unexplained.setdefault(slot, seq)
        except Corrupt as error:
            raise Corrupt(f"record {seq}: {error}") from None
        sealed.take()  # So it forgets old keys.


def _checkpoint(path: Path) -> Checkpoint:
    try:
        return json.decode(_text(path), type=Checkpoint)
    except DecodeError as error:
        raise Corrupt(f"the witness {path} is no checkpoint: {error}") from None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError) as error:
        raise Corrupt(f"the witness or its public key cannot be read: {error}") from None
