"""The HTTP client for model servers. No other module knows which library it is."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import pyqwest

from hkos.abi.errors import Unavailable

MAX_BODY_BYTES = 64 << 20
"""A stream wraps each token in some 300 bytes, so this allows for the longest real replies."""

_FAULTS = (
    OSError,
    pyqwest.DecodingError,
    pyqwest.ReadError,
    pyqwest.RemoteProtocolError,
    pyqwest.WriteError,
)


class Events:
    """Cuts a stream of server-sent events into the data of each. It does no I/O."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        # A CR ends a line by itself, so the LF of a pair that was split must not end another.
        split_pair = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r") if chunk else self._after_cr
        events = []
        for piece in chunk[split_pair:].splitlines(keepends=True):
            self._line += piece
            if not piece.endswith((b"\r", b"\n")):
                break
            line = bytes(self._line).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
            self._line.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events


class Response:
    def __init__(self, response: pyqwest.Response) -> None:
        self.status = response.status
        self.is_stream = "text/event-stream" in response.headers.get("content-type", "").lower()
        self._chunks = response.content
        self._size_bytes = 0

    async def read(self, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
        """The body, or as much as had come when it passed `limit_bytes`."""
        body = bytearray()
        while len(body) <= limit_bytes and (chunk := await self._next()) is not None:
            body += chunk
        return bytes(body)

    async def events(self) -> AsyncIterator[bytes]:
        events = Events()
        while (chunk := await self._next()) is not None:
            for event in events.feed(chunk):
                yield event

    async def release(self) -> None:
        """Give the body a moment to end, since only then is its connection used again."""
        with suppress(*_FAULTS):
            async with asyncio.timeout(0.05):
                await self._next()

    async def _next(self) -> bytes | None:
        if (buffer := await anext(self._chunks, None)) is None:
            return None
        self._size_bytes += len(buffer)
        if self._size_bytes > MAX_BODY_BYTES:
            raise Unavailable(f"the model server's reply is past {MAX_BODY_BYTES} bytes")
        return bytes(buffer)


class Pool:
    """Kept-alive connections. `timeout_s` bounds each silence, not the whole call."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._transport = pyqwest.HTTPTransport(
            connect_timeout=timeout_s,
            read_timeout=timeout_s,
            pool_max_idle_per_host=256,
            # Most model servers drop an idle connection at 5 s, which would race with its reuse.
            pool_idle_timeout=4,
            tls_include_system_certs=True,
            # A redirect would take the prompt to a host that the operator never named.
            follow_redirects=False,
            enable_otel=False,
        )

    @asynccontextmanager
    async def post(self, url: str, headers: dict[str, str], body: bytes) -> AsyncIterator[Response]:
        """Leaving early closes the connection, which is how a server is told to stop."""
        try:
            request = pyqwest.Request("POST", url, pyqwest.Headers(headers.items()), body)
        except ValueError:
            raise Unavailable("the model server's `url` or key is malformed") from None
        try:
            async with await self._transport.execute(request) as response:
                yield Response(response)
        except TimeoutError:
            raise Unavailable(
                f"the model server was silent for {self._timeout_s:g} s; see `timeout_s`"
            ) from None
        except _FAULTS as fault:
            raise Unavailable(f"the connection to the model server failed: {fault}") from None
