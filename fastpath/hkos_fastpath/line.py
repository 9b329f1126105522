"""The calling end of a dial line (see `hkos.dial`), for asyncio."""

import asyncio
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hkos import dial, wire


class Connection:
    """One dialled call, as frames."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self._frames = wire.Frames()
        self._received: deque[bytes] = deque()

    def send(self, body: bytes) -> None:
        # If the other side has hung up, `receive` says so.
        if not self.writer.is_closing():
            self.writer.write(wire.frame(body))

    async def receive(self) -> bytes:
        """The next frame. Raises ConnectionError once the other side has hung up."""
        while not self._received:
            data = await self.reader.read(1 << 18)
            if not data:
                raise ConnectionResetError
            self._received.extend(self._frames.feed(data))
        return self._received.popleft()


class Line:
    def __init__(self, line: socket.socket) -> None:
        line.setblocking(False)
        self._line = line

    @asynccontextmanager
    async def dial(self, note: bytes) -> AsyncIterator[Connection]:
        """Place a call, and hang up on the way out."""
        while True:
            try:
                stream = dial.dial(self._line, note)
                break
            except BlockingIOError:
                await asyncio.sleep(0.01)
        reader, writer = await asyncio.open_unix_connection(sock=stream)
        try:
            yield Connection(reader, writer)
        finally:
            writer.transport.abort()
