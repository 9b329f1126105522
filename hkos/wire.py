"""Frames on a stream socket: four bytes of length, big-endian, then that many bytes."""

from collections.abc import Iterator
from typing import BinaryIO

from hkos.abi.errors import Invalid

MAX_FRAME_BYTES = 16 << 20


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(4) + body


def receive(stream: BinaryIO) -> bytes:
    """One frame, from a peer that is trusted with its length."""
    return stream.read(int.from_bytes(stream.read(4)))


class Frames:
    """Cuts a stream into frames. It does no I/O."""

    def __init__(self, limit_bytes: int = MAX_FRAME_BYTES) -> None:
        self.limit_bytes = limit_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield each frame that `data` completes. An oversized one is refused by its header."""
        buffer, size = self._buffer, len(data) - 4
        if not buffer and size == int.from_bytes(data[:4]) and size <= self.limit_bytes:
            yield data[4:]  # Most reads are exactly one frame.
            return
        buffer += data
        while len(buffer) >= 4:
            size = int.from_bytes(buffer[:4])
            if size > self.limit_bytes:
                raise Invalid(f"a message of {size} bytes is past the limit of {self.limit_bytes}")
            if len(buffer) < 4 + size:
                return
            body = bytes(buffer[4 : 4 + size])
            del buffer[: 4 + size]
            yield body
