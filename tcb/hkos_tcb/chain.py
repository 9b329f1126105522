"""The hash chain and its signed checkpoints. No I/O.

A line of the log is `{"seq":N,"hash":"H","record":R}`, where H is the SHA-256 of the hash before
it and the bytes of R. A chain cannot show that its tail was cut. A checkpoint can: it signs the
length and the head, and is kept somewhere else.
"""

from collections.abc import Iterable, Iterator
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


def sign(key: Ed25519PrivateKey, length: int, head: bytes) -> Checkpoint:
    signature = key.sign(_statement(FORMAT, length, head.hex()))
    return Checkpoint(FORMAT, length, head.hex(), signature.hex())


def check_signature(key: Ed25519PublicKey, point: Checkpoint) -> Checkpoint:
    try:
        key.verify(
            bytes.fromhex(point.signature), _statement(point.format, point.length, point.head)
        )
    except (InvalidSignature, ValueError):
        raise Corrupt("the checkpoint was not signed by this log's key") from None
    if point.format > FORMAT:
        raise Corrupt(f"the log has format {point.format}; upgrade HKOS to read it")
    return point


def _statement(format: int, length: int, head: str) -> bytes:
    return f"hkos checkpoint {format}\n{length}\n{head}\n".encode()


class Chain:
    def __init__(self) -> None:
        self.length, self.head, self.torn_bytes = 0, GENESIS, 0

    def extend(self, record: bytes) -> bytes:
        """The line that adds `record`."""
        line, self.head = self._next(record)
        self.length += 1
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
            self.length, self.head = self.length + 1, head
            if self.length == point.length and head.hex() != point.head:
                raise Corrupt(f"record {self.length} is not the one that the checkpoint signed")
            yield record
        if self.length < point.length:
            signed = f"the checkpoint signed {point.length} records"
            raise Corrupt(f"record {self.length + 1} is missing: the log was cut, and {signed}")

    def _next(self, record: bytes) -> tuple[bytes, bytes]:
        head = sha256(self.head + record).digest()
        line = b'{"seq":%d,"hash":"%s","record":%s}\n' % (
            self.length + 1,
            head.hex().encode(),
            record,
        )
        return line, head
