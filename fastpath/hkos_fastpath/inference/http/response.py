"""A reply from a model server, whichever transport brought it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from hkos.abi.errors import Unavailable
from hkos_fastpath.calls import CUT_OFF
from hkos_fastpath.inference.http.events import Events

MAX_BODY_BYTES = 64 << 20
"""A stream wraps each token in some 300 bytes, so this allows for the longest real replies."""

IDLE_S = 4
"""Most model servers drop an idle connection at 5 s, which would race with its reuse."""


class NotSent(Unavailable):
    """No connection was made, so the server cannot have seen the request."""


def silent(timeout_s: float) -> Unavailable:
    return Unavailable(f"the model server was silent for {timeout_s:g} s; see `timeout_s`", CUT_OFF)


def broken(fault: object, kind: type[Unavailable] = Unavailable) -> Unavailable:
    return kind(f"the connection to the model server failed: {fault}", CUT_OFF)


class Response(ABC):
    """Close it, whatever happens. Closing early is how a server is told to stop."""

    status: int
    headers: Mapping[str, str]
    _size_bytes = 0

    @abstractmethod
    async def chunk(self) -> bytes | None:
        """More of the body, or None at its end."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def is_stream(self) -> bool:
        return "text/event-stream" in self.headers.get("content-type", "").lower()

    async def read(self, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
        """The body, or as much as had come when it passed `limit_bytes`."""
        chunks = []
        while self._size_bytes <= limit_bytes and (chunk := await self.chunk()) is not None:
            chunks.append(self._counted(chunk))
        return b"".join(chunks)

    async def events(self) -> AsyncIterator[list[bytes]]:
        """The data of each event, in the batches that they came in."""
        events = Events()
        while (chunk := await self.chunk()) is not None:
            if batch := events.feed(self._counted(chunk)):
                yield batch

    async def release(self) -> None:
        """Give the body a moment to end, since only then is its connection used again."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(0.05):
                await self.chunk()

    def _counted(self, chunk: bytes) -> bytes:
        self._size_bytes += len(chunk)
        if self._size_bytes > MAX_BODY_BYTES:
            raise Unavailable(f"the model server's reply is past {MAX_BODY_BYTES} bytes")
        return chunk
