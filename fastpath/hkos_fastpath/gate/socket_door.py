"""The SDK's door: length-prefixed msgpack on a unix socket.

Whatever one client sends, it harms only itself. A malformed call gets an error under its own id.
A stream that can no longer be cut into calls gets an error under id 0, and is closed.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

from msgspec import DecodeError, msgpack

from hkos import wire
from hkos.abi import syscalls
from hkos.abi.envelope import Envelope, wrap
from hkos.abi.errors import InDoubt, Invalid, KernelError, Unavailable
from hkos.abi.syscalls.coherence import CONFIRM
from hkos.link import respond
from hkos_fastpath import eager
from hkos_fastpath.gate.coherence.holder import Holder
from hkos_fastpath.gate.gate import Gate
from hkos_fastpath.gate.sessions import Session

MAX_CONNECTIONS = 8192
MAX_CALLS_IN_FLIGHT = 4096
MAX_BYTES_IN_FLIGHT = 256 << 20
MAX_UNREAD_BYTES = 32 << 20
MAX_LOGIN_BYTES = 256 << 10
LOGIN_S = 30

_decode = msgpack.Decoder(Envelope).decode


class SocketDoor:
    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.clients: set[Client] = set()
        self.closing = False

    async def open(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        # Not create_unix_server, which from Python 3.13 looks for the socket's file to remove it.
        self._server = await loop.create_server(
            lambda: Client(self, Session()), sock=listener, backlog=4096
        )

    def usher(self, run: Session) -> Callable[[], "Client"]:
        return lambda: Client(self, Session(run.key, run.agent, run=run.run))

    def close(self) -> list[asyncio.Task[None]]:
        """Take no more calls, and stop inference. Returns the calls that are still going."""
        self.closing = True
        for client in self.clients:
            for id in [id for id, (_, asked) in client.calls.items() if asked.kind == "llm_infer"]:
                client.cancel(id)
        return [work for client in self.clients for work, _ in client.calls.values()]


class Client(asyncio.Protocol):
    def __init__(self, door: SocketDoor, session: Session) -> None:
        self._door, self._session = door, session
        self._frames = wire.Frames(MAX_LOGIN_BYTES)
        self._writable = asyncio.Event()
        self._bytes_in_flight, self._loop = 0, asyncio.get_running_loop()
        self.calls: dict[int, tuple[asyncio.Task[None], Envelope]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(1 << 20)
        self._writable.set()
        unix = transport.get_extra_info("socket").family == socket.AF_UNIX
        self._holder = self._session.holder = Holder(self._send, self._is_flushed, polls=unix)
        self._door.clients.add(self)
        if len(self._door.clients) > MAX_CONNECTIONS:
            self._hang_up(Unavailable(f"the kernel has {MAX_CONNECTIONS} connections; retry"))
        late = Invalid(f"no login came within {LOGIN_S} s")
        self._login_due = asyncio.get_running_loop().call_later(LOGIN_S, self._hang_up, late)

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self._frames.feed(data):
                self._begin(_decode(frame))
        except KernelError as error:
            self._hang_up(error)
        except (DecodeError, UnicodeError, RecursionError) as error:
            self._hang_up(Invalid(f"a message must be [id, kind, body, task] in msgpack: {error}"))

    def connection_lost(self, _: Exception | None) -> None:
        self._login_due.cancel()
        self._door.clients.remove(self)
        self._door.gate.remembering.leasing.lost(self._holder)
        self._session.holder = None
        self._writable.set()
        for id in list(self.calls):
            self.cancel(id)
        if not self._door.closing:
            self._door.gate.sessions.close(self._session)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        self._transport.resume_reading()

    def _begin(self, request: Envelope) -> None:
        if request.kind == "cancel":
            return self.cancel(request.id)
        if request.kind == CONFIRM:
            recall = msgpack.decode(request.body, type=int)
            return self._door.gate.remembering.leasing.confirmed(self._holder, recall)
        if request.id in self.calls:
            raise Invalid(f"call {request.id} is still in flight; give each call its own id")
        if self._door.closing:
            return self._refuse(request.id, Unavailable("the kernel is stopping; see hkos status"))
        if len(self.calls) >= MAX_CALLS_IN_FLIGHT or self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
            return self._refuse(request.id, Unavailable("too much is in flight here; await some"))
        self._bytes_in_flight += len(request.body)
        # Only with nothing in flight, or it would pass a call that came before it.
        if request.kind not in ("mem_read", "mem_lease") or self.calls:
            self.calls[request.id] = self._loop.create_task(self._serve(request)), request
        elif waiting := eager.start(self._serve(request)):
            self.calls[request.id] = waiting, request
        return None

    def cancel(self, id: int) -> None:
        work, request = self.calls.get(id, (None, None))
        if work and request and (row := syscalls.TABLE.get(request.kind)) and row.cancellable:
            work.cancel()
            self._end(request)
            if row.right == "call":
                self._refuse(id, InDoubt("the call was cancelled, but an effect runs to its end"))
            else:
                self._refuse(id, Unavailable("the call was cancelled; see hkos status"))

    async def _serve(self, request: Envelope) -> None:
        def emit(text: str, reasoning: str = "") -> None:
            if text:
                self._send(wrap(request.id, "part", text))

        async def serve(call: "syscalls.Syscall[Any]") -> Any:
            result = await self._door.gate.syscall(self._session, request.task, call, emit)
            # Until it is encoded, a large result is only a reference to what the cache holds.
            while not self._writable.is_set():
                await self._writable.wait()
            return result

        self._send(await respond(request, syscalls.TYPES, serve))
        self._end(request)
        if not self._session.key:
            self._transport.close()
        elif request.kind == "login":
            self._login_due.cancel()
            self._frames.limit_bytes = wire.MAX_FRAME_BYTES

    def _end(self, request: Envelope) -> None:
        self.calls.pop(request.id, None)
        self._bytes_in_flight -= len(request.body)

    def _is_flushed(self) -> bool:
        return not (self._transport.is_closing() or self._transport.get_write_buffer_size())

    def _refuse(self, id: int, error: KernelError) -> None:
        self._send(wrap(id, "error", error.refusal()))

    def _hang_up(self, error: KernelError) -> None:
        self._refuse(0, error)
        self._transport.close()

    def _send(self, envelope: Envelope) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(msgpack.encode(envelope)))
            # Only now: a client may be sending, with one answer that it gave up on still unread.
            if (
                not self._writable.is_set()
                and self._transport.get_write_buffer_size() > MAX_UNREAD_BYTES
            ):
                self._transport.pause_reading()
