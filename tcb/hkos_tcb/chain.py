"""The hash chain and its signed checkpoints. No I/O.

A line of the log is `{"seq":N,"hash":"H","record":R}`, where H is the SHA-256 of the hash before
it and of R's own. So an excerpt of the log needs only a digest of each record that it leaves out.

A chain cannot show that its tail was cut. A checkpoint can: it signs the length and the head, and
is kept somewhere else.
"""

from binascii import hexlify
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from hkos.abi.records import FORMAT

GENESIS = bytes(32)


class Corrupt(Exception):
    """The log is not what was written."""


class Checkpoint(Struct, frozen=True):
    format: int
    length: int
    head: str
    signature: str


def sign(key: Ed25519PrivateKey, length: int, head: bytes, kind: str = "checkpoint") -> Checkpoint:
    signature = key.sign(_statement(kind, FORMAT, length, head.hex()))
    return Checkpoint(FORMAT, length, head.hex(), signature.hex())


def check_signature(keys: Iterable[str], point: Checkpoint, kind: str = "checkpoint") -> Checkpoint:
    statement = _statement(kind, point.format, point.length, point.head)
    for key in keys:
        with suppress(InvalidSignature, ValueError):
            public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
            public.verify(bytes.fromhex(point.signature), statement)
            if point.format > FORMAT:
                raise Corrupt(f"the log has format {point.format}; upgrade HKOS to read it")
            return point
    raise Corrupt(f"the {kind} was not signed by this log's key")


def _statement(kind: str, format: int, length: int, head: str) -> bytes:
    return f"hkos {kind} {format}\n{length}\n{head}\n".encode()


class Chain(Struct):
    """A position in the log."""

    length: int = 0
    head: bytes = GENESIS
    offset: int = 0
    torn_bytes: int = 0

    def extend(self, record: bytes) -> bytes:
        """The line that adds `record`."""
        line, self.head = self._next(record)
        self.length += 1
        self.offset += len(line)
        return line

    def follow(self, lines: Iterable[bytes], point: Checkpoint) -> Iterator[bytes]:
        """Yield each record, or raise at the first that is wrong. A torn last line is no record."""
        for line in lines:
            start = line.find(b'"record":') + 9
            expected, head = self._next(record := line[start:-2])
            if self.torn_bytes or line != expected:
                # A line whose only fault is its last byte was written whole, and then changed.
                if self.torn_bytes or line.endswith(b"\n") or line[:-1] == expected[:-1]:
                    raise Corrupt(f"record {self.length + 1} is changed, missing or out of place")
                self.torn_bytes = len(line)
                continue
            self.length, self.head, self.offset = self.length + 1, head, self.offset + len(line)
            if self.length == point.length and head.hex() != point.head:
                raise Corrupt(f"record {self.length} is not the one that the checkpoint signed")
            yield record
        if self.length < point.length:
            signed = f"the checkpoint signed {point.length} records"
            raise Corrupt(f"record {self.length + 1} is missing: the log was cut, and {signed}")

    def _next(self, record: bytes) -> tuple[bytes, bytes]:
        head = sha256(self.head + sha256(record).digest()).digest()
        line = b'{"seq":%d,"hash":"%s","record":%s}\n' % (self.length + 1, hexlify(head), record)
        return line, head
