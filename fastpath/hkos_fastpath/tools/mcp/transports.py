"""The two ways to a server, each with a bound on what it may send."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client._transport import TransportStreams
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from hkos_fastpath.line import Line

MAX_MESSAGE_BYTES = 8 << 20
_TOO_LONG = f"it sent a message past the limit of {MAX_MESSAGE_BYTES} bytes"


@asynccontextmanager
async def stdio(spawner: Line, note: bytes) -> AsyncIterator[TransportStreams]:
    """Raises ConnectionError, out of its body, once the server has gone."""
    heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, said = anyio.create_memory_object_stream[SessionMessage]()
    with heard, incoming, outgoing, said:
        async with spawner.dial(note) as call, anyio.create_task_group() as pumps:
            # A server speaks in lines, not in the frames that a dialled call would make.
            pumps.start_soon(_read, call.reader, heard)
            pumps.start_soon(_write, said, call.writer)
            yield incoming, outgoing
            pumps.cancel_scope.cancel()


async def _read(
    reader: asyncio.StreamReader, heard: ObjectSendStream[SessionMessage | Exception]
) -> None:
    line = bytearray()
    with suppress(ConnectionResetError, BrokenPipeError):
        while data := await reader.read(1 << 14):
            for piece in data.splitlines(keepends=True):
                line += piece
                if len(line) > MAX_MESSAGE_BYTES:
                    raise ConnectionError(_TOO_LONG)
                if line.endswith(b"\n"):
                    with suppress(ValueError):  # Many servers print a banner, or a stray log line.
                        message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                        await heard.send(SessionMessage(message))
                    line.clear()
                    await asyncio.sleep(0)  # or a flood would have the loop to itself
    raise ConnectionError("it has stopped")


async def _write(said: ObjectReceiveStream[SessionMessage], writer: asyncio.StreamWriter) -> None:
    async for each in said:
        line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
        if not writer.is_closing():
            writer.write(f"{line}\n".encode())
            with suppress(OSError):  # The reader reports it.
                await writer.drain()


@asynccontextmanager
async def http(url: str, key: str | None) -> AsyncIterator[TransportStreams]:
    headers = {"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {})
    client = await asyncio.to_thread(  # It reads the host's certificates.
        httpx2.AsyncClient,
        headers=headers,
        timeout=None,  # Each request has its own, and a stream of notifications has none.
        limits=httpx2.Limits(max_connections=None),
        max_redirects=0,
        event_hooks={"response": [_screen]},
    )
    async with (
        client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES
        ) as streams,
    ):
        yield streams


async def _screen(response: httpx2.Response) -> None:
    if response.status_code in (401, 403) and response.request.method == "POST":
        raise ConnectionError(f"it answered {response.status_code}; check its key_env")
    if response.headers.get("content-encoding", "identity") != "identity":
        raise ConnectionError("it compressed its answer, though it was asked not to")
    events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    if isinstance(response.stream, httpx2.AsyncByteStream) and not (events and response.is_success):
        response.stream = _Bounded(response.stream)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise ConnectionError(_TOO_LONG)
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
