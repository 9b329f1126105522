"""Reads a bundle and checks every line of it. It may be a stranger's."""

import hmac
import zlib
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import IO, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct, json, msgpack
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos_tcb.chain import Checkpoint, Corrupt, check_signature
from hkos_tcb.vault import PREAMBLE_BYTES
from hkos_userland.forensics.bundle import lines
from hkos_userland.forensics.selection import Numbered
from hkos_userland.forensics.source import Missing

T = TypeVar("T")

_line, _record = json.Decoder(lines.AnyLine).decode, json.Decoder(ev.Record).decode


class Proof(Struct, frozen=True):
    tasks: list[str]
    records: int
    omitted: int
    first: int
    last: int
    """The stretch of the log that the records and the digests cover."""
    sealed: int
    copied: int
    lost: int
    inherited: bool
    signer: str
    key_given: bool
    """Whether the signer was checked against a key from outside the bundle."""
    witnessed: int | None
    """The length of a checkpoint from outside, which the bundle meets."""


class Checked:
    """Raises Corrupt unless all is as it was exported."""

    def __init__(self, file: IO[bytes], witness: Checkpoint | None, keys: list[str] | None) -> None:
        self.records: list[Numbered] = []
        self.payloads: dict[str, bytes | Missing] = {}
        self._keys: dict[int, bytes] = {}
        self._hash, self._held_bytes, self._sealed, self._number = sha256(), 0, 0, 0
        self._witness, self._key_given = witness, keys is not None
        try:
            self._read(_lines(file), keys)
        except (ValueError, OverflowError, RecursionError) as error:
            raise Corrupt(f"line {self._number + 1} is malformed: {str(error)[:200]}") from None

    def proof(self) -> Proof:
        header = self.header
        lost = sum(isinstance(each, Missing) for each in self.payloads.values())
        return Proof(
            tasks=header.tasks,
            records=len(self.records),
            omitted=header.checkpoint.length - header.start.length - len(self.records),
            first=header.start.length + 1,
            last=header.checkpoint.length,
            sealed=self._sealed,
            copied=len(self.payloads) - self._sealed - lost,
            lost=lost,
            inherited=header.inherited is not None,
            signer=self._signer,
            key_given=self._key_given,
            witnessed=self._witness.length if self._witness else None,
        )

    def _read(self, rest: Iterator[bytes], keys: list[str] | None) -> None:
        self.header = header = _header(text := next(rest))
        trusted = header.public_keys if keys is None else _endorsed(keys, header.rotations)
        check_signature(trusted, header.checkpoint)
        if self._witness:
            _check_span(check_signature(trusted, self._witness), header)
        self._chain = replace(header.start)
        self._count(text)
        for text in rest:
            line = None if text.startswith(lines.RECORD) else _line(text)
            if isinstance(line, lines.Signature):
                if next(rest, None) or text != json.encode(line) + b"\n":
                    raise Corrupt("something was added to its signature")
                return self._finish(line.seal, trusted)
            self._take(line) if line else self._follow(text)
            self._count(text, held=not isinstance(line, lines.Omitted))
        raise Corrupt("it is cut short, and has no signature")

    def _count(self, text: bytes, *, held: bool = True) -> None:
        self._hash.update(text)
        self._number, self._held_bytes = self._number + 1, self._held_bytes + len(text) * held
        if self._held_bytes > lines.MAX_HELD_BYTES:
            raise Corrupt(f"its records and payloads are over {lines.MAX_HELD_BYTES >> 20} MB")

    def _follow(self, text: bytes) -> None:
        if self._chain.extend(record := lines.record_in(text)) != text:
            raise Corrupt(f"record {self._chain.length} is changed, missing or out of place")
        self.records.append((self._chain.length, _bounded(_record(record))))
        self._meet_witness()

    def _skip(self, digests: bytes) -> None:
        if len(digests) % lines.DIGEST_BYTES:
            raise ValueError("a digest is cut short")
        chain, size = self._chain, lines.DIGEST_BYTES
        pause = max(0, self._witness.length - chain.length) * size if self._witness else 0
        for run in (digests[:pause], digests[pause:]):
            head = chain.head
            for at in range(0, len(run), size):
                head = sha256(head + run[at : at + size]).digest()
            chain.length, chain.head = chain.length + len(run) // size, head
            self._meet_witness()

    def _meet_witness(self) -> None:
        point, chain = self._witness, self._chain
        if point and point.length == chain.length and point.head != chain.head.hex():
            raise Corrupt(f"record {point.length} is not the one that your checkpoint signed")

    def _take(self, line: lines.Line) -> None:
        match line:
            case lines.Omitted(digests):
                self._skip(digests)
            case lines.Key(slot, material):
                self._keys[slot] = material
            case lines.Sealed(name) | lines.Copy(name) | lines.Lost(name) if name in self.payloads:
                raise Corrupt(f"payload {name[:100]} is given twice")
            case lines.Sealed(reference, box):
                self.payloads[reference] = self._unseal(reference, box)
                self._sealed += 1
            case lines.Copy(reference, content) | lines.Lost(reference, content):
                self.payloads[reference] = content
            case _:
                raise ValueError("it is a second header")

    def _unseal(self, reference: str, box: bytes) -> bytes:
        key = self._keys.get(ev.slot_of(reference), b"")
        _, _, _, digest, *deflated = reference.split(":")
        with suppress(InvalidTag, zlib.error):
            plain = AESGCM(key[:32]).decrypt(bytes.fromhex(digest)[:12], box, None)
            if hmac.digest(key[32:], plain, "sha256")[:16].hex() == digest:
                if deflated:
                    plain = zlib.decompressobj().decompress(plain, PREAMBLE_BYTES.stop)
                    self._held_bytes += len(plain)
                return plain
        raise Corrupt(f"payload {reference[:100]} is changed")

    def _finish(self, seal: Checkpoint, trusted: list[str]) -> None:
        point, chain = self.header.checkpoint, self._chain
        if (chain.length, chain.head.hex()) != (point.length, point.head):
            raise Corrupt("its records do not lead to its checkpoint")
        if seal.head != self._hash.hexdigest():
            raise Corrupt("it was changed after it was signed")
        check_signature(trusted, seal, "bundle")
        self._signer = next(key for key in trusted if _signed([key], seal, "bundle"))


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    if file.read(len(lines.MAGIC)) != lines.MAGIC:
        raise Corrupt("it does not begin as a bundle does")
    file.seek(0)
    while text := file.readline(lines.MAX_LINE_BYTES):
        if not text.endswith(b"\n"):
            raise Corrupt(f"it is cut short, or has a line over {lines.MAX_LINE_BYTES >> 20} MB")
        yield text


def _bounded(value: T) -> T:
    """JSON has numbers of any size. A kernel's have all passed through 64 bits."""
    msgpack.encode(value)
    return value


class _Versioned(Struct):
    format: int


def _header(text: bytes) -> lines.Header:
    if (format := json.decode(text, type=_Versioned).format) > lines.FORMAT:
        raise Corrupt(f"it has format {format}; upgrade HKOS to read it")
    header = _bounded(json.decode(text, type=lines.Header))
    if max(len(header.public_keys), len(header.rotations)) > lines.MAX_KEYS:
        raise Corrupt(f"it lists more than {lines.MAX_KEYS} public keys")
    return header


def _endorsed(keys: list[str], rotations: list[ev.Rotated]) -> list[str]:
    """`keys`, and each that took over from one of them."""
    trusted = list(keys)
    for rotation in rotations:
        word = Checkpoint(ev.FORMAT, 0, rotation.key, rotation.endorsement)
        if _signed([*trusted[-1:], *keys], word, "key"):
            trusted.append(rotation.key)
    return trusted


def _signed(keys: list[str], point: Checkpoint, kind: str) -> bool:
    with suppress(Corrupt):
        return bool(check_signature(keys, point, kind))
    return False


def _check_span(witness: Checkpoint, header: lines.Header) -> None:
    first, last = header.start.length + 1, header.checkpoint.length
    if not first <= witness.length <= last:
        raise Corrupt(
            f"your checkpoint is of record {witness.length}, so it says nothing of records {first}"
            f" to {last}; give one from that stretch, or export again to reach a later one"
        )
