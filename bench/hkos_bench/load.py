"""Closed-loop HTTP load on loopback. No two bodies are alike."""

import asyncio
import os
import time
from dataclasses import dataclass, field
from typing import cast

import httptools

GRACE_S = 45


@dataclass(frozen=True)
class Target:
    port: int
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Tally:
    latencies_s: list[float] = field(default_factory=list)
    """Of the requests that were answered in full, and with 200."""
    failures: int = 0


class _Client(asyncio.Protocol):
    def __init__(self, target: Target, size_bytes: int, stream: bool, until: float, tally: Tally):
        self._until, self._tally, self._body = until, tally, bytearray()
        self._last = b"[DONE]" if stream else b'"usage"'
        opening = b'{"model":"bench","max_tokens":64,%b"messages":[{"role":"user","content":"' % (
            b'"stream":true,' * stream
        )
        self._closing = (b" lorem ipsum" * size_bytes)[: size_bytes - len(opening) - 36] + b'"}]}'
        headers = {"host": f"127.0.0.1:{target.port}", "content-type": "application/json"}
        headers |= {"content-length": str(size_bytes)} | target.headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._opening = f"POST /v1/chat/completions HTTP/1.1\r\n{lines}\r\n".encode() + opening
        self._parser = httptools.HttpResponseParser(self)
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._ask()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        now = time.perf_counter()
        if self._parser.get_status_code() == 200 and self._last in self._body:
            self._tally.latencies_s.append(now - self._asked)
        else:
            self._tally.failures += 1
        if now < self._until:
            self._ask()
        else:
            self.done.set_result(None)

    def _ask(self) -> None:
        self._body.clear()
        self._asked = time.perf_counter()
        # It differs from its first word on, so no cache of any kind can help.
        self.transport.write(self._opening + os.urandom(16).hex().encode() + self._closing)


async def drive(
    target: Target, *, connections: int, seconds: float, size_bytes: int, stream: bool = False
) -> Tally:
    """Each connection asks at least once, and again as soon as it is answered until time is up."""
    loop, tally, until = asyncio.get_running_loop(), Tally(), time.perf_counter() + seconds
    opened = await asyncio.gather(
        *(
            loop.create_connection(
                lambda: _Client(target, size_bytes, stream, until, tally), "127.0.0.1", target.port
            )
            for _ in range(connections)
        )
    )
    _, stuck = await asyncio.wait([client.done for _, client in opened], timeout=seconds + GRACE_S)
    tally.failures += len(stuck)
    for transport, _ in opened:
        transport.close()
    return tally
