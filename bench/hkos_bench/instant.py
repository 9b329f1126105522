"""A simulated model server that answers at once: `python -m hkos_bench.instant PORT`."""

import asyncio
import sys
from typing import cast

import httptools
import uvloop
from msgspec import json

STREAM_TOKENS, TOKEN_S = 20, 0.05

_HEAD = {"id": "chatcmpl-0", "created": 0, "model": "bench"}
_USAGE = {"prompt_tokens": 250, "completion_tokens": STREAM_TOKENS, "total_tokens": 270}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "ok " * STREAM_TOKENS}}
_BODY = json.encode(
    _HEAD
    | {
        "object": "chat.completion",
        "choices": [_CHOICE | {"finish_reason": "stop"}],
        "usage": _USAGE,
    }
)
_WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _event(delta: dict[str, str], finish: str | None, **more: object) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return _chunk(
        json.encode(_HEAD | {"object": "chat.completion.chunk", "choices": [choice]} | more)
    )


class Server(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._body = cast(asyncio.Transport, transport), bytearray()
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if len(self._body) < 4096 and b'"stream":true' in self._body:
            self._transport.write(_STREAM)
            self._stream(STREAM_TOKENS)
        else:
            self._transport.write(_WHOLE % (len(_BODY), _BODY))
        self._body.clear()

    def _stream(self, left: int) -> None:
        if self._transport.is_closing():
            return
        if left:
            self._transport.write(_event({"content": "ok "}, None))
            asyncio.get_running_loop().call_later(TOKEN_S, self._stream, left - 1)
        else:
            self._transport.write(
                _event({}, "stop", usage=_USAGE) + _chunk(b"[DONE]") + b"0\r\n\r\n"
            )


async def _serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
