"""Calls between two kernel processes, over one ZeroMQ socket.

Whatever is sent in one turn of the event loop travels as one message, in order. While the peer is
away, calls wait for `PATIENCE_S` and then fail. Calls in flight when it goes fail at once.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import zmq
from msgspec import msgpack

from hkos.abi.core import Call
from hkos.abi.envelope import Envelope, answer_type, unwrap, wrap
from hkos.abi.errors import KernelError, Refusal, Unavailable

PATIENCE_S = 5.0

Handler = Callable[[Any], Awaitable[Any]]

# Nothing is dropped for a slow peer, and nothing is kept for one that has gone.
_OPTIONS = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.LINGER: 0, zmq.IMMEDIATE: 1, zmq.RECONNECT_IVL: 10}
_decode = msgpack.Decoder(list[Envelope]).decode


async def respond(request: Envelope, allowed: dict[str, type[Any]], serve: Handler) -> Envelope:
    try:
        return wrap(request.id, "ok", await serve(unwrap(request, allowed)))
    except KernelError as error:
        return wrap(request.id, "error", error.refusal())
    except Exception:
        logging.exception("%s failed", request.kind)
        fault = Unavailable.because(f"{request.kind} failed inside the kernel; see its log")
        return wrap(request.id, "error", fault)


def _drain(socket: zmq.Socket[bytes]) -> Iterator[bytes]:
    # ZeroMQ's descriptor is edge-triggered: it stays silent until this has run dry.
    while socket.get(zmq.EVENTS) in (1, 3):  # POLLIN, with or without POLLOUT
        yield socket.recv()


class Link:
    def __init__(self, peer: str, serve: Handler, on_change: Callable[[], None]) -> None:
        self.peer, self.up = peer, False
        self.allowed: dict[str, type[Any]] = {}
        self._serve, self._on_change = serve, on_change
        self._loop = asyncio.get_running_loop()
        # Ids never repeat across restarts, so a late answer cannot meet a new call.
        self._ids = itertools.count(time.time_ns())
        self._asked: dict[int, tuple[asyncio.Future[Any], Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._outbox: list[Envelope] = []
        self._patience: asyncio.TimerHandle | None = None
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        for option, value in _OPTIONS.items():
            self.socket.set(option, value)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor: zmq.Socket[bytes] = self.socket.get_monitor_socket(events)
        self._loop.add_reader(self.socket.fileno(), self._receive)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._loop.call_soon(self._watch)

    def call(self, call: Call[Any]) -> asyncio.Future[Any]:
        id, answer = next(self._ids), self._loop.create_future()
        self._send(wrap(id, type(call).__name__, call))
        self._asked[id] = answer, answer_type(type(call))
        if call.cancellable:
            answer.add_done_callback(lambda _: self._cancel(id))
        return answer

    def _cancel(self, id: int) -> None:
        if self._asked.pop(id, None):
            self._send(wrap(id, "cancel", None))

    def _send(self, envelope: Envelope) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(envelope)

    def _flush(self) -> None:
        if not self.up:
            self._patience = self._patience or self._loop.call_later(PATIENCE_S, self._give_up)
        elif self._outbox:
            batch, self._outbox = self._outbox, []
            try:
                self.socket.send(msgpack.encode(batch), zmq.NOBLOCK)
            except zmq.Again:
                self._give_up()
            self._receive()

    def _give_up(self) -> None:
        asked, self._asked, self._outbox, self._patience = self._asked, {}, [], None
        for answer, _ in asked.values():
            if not answer.done():
                message = f"the kernel's {self.peer} process is away; see hkos status, and retry"
                answer.set_exception(Unavailable(message))

    def _watch(self) -> None:
        for event in _drain(self._monitor):
            self._monitor.recv()  # the address
            was, self.up = self.up, int.from_bytes(event[:2], "little") != zmq.EVENT_DISCONNECTED
            self._receive()
            if self.up and self._patience:
                self._patience.cancel()
                self._patience = None
                self._flush()
            if was and not self.up:
                self._give_up()
            if was != self.up:
                self._on_change()

    def _receive(self) -> None:
        for batch in _drain(self.socket):
            for envelope in _decode(batch):
                if envelope.kind in ("ok", "error"):
                    self._resolve(envelope)
                elif envelope.kind != "cancel":
                    self._serving[envelope.id] = self._loop.create_task(self._answer(envelope))
                elif work := self._serving.pop(envelope.id, None):
                    work.cancel()

    def _resolve(self, envelope: Envelope) -> None:
        answer, kind = self._asked.pop(envelope.id, (None, Any))
        if answer is None or answer.done():
            return
        if envelope.kind == "ok":
            answer.set_result(msgpack.decode(envelope.body, type=kind))
        else:
            answer.set_exception(msgpack.decode(envelope.body, type=Refusal).error())

    async def _answer(self, request: Envelope) -> None:
        self._send(await respond(request, self.allowed, self._serve))
        self._serving.pop(request.id, None)
