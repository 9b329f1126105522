"""The blocking SDK. A task and its children share one connection, from any number of threads."""

import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Self, TypeVar, Unpack

from hkos import wire
from hkos.abi import syscalls
from hkos.abi.chat import Reply
from hkos.abi.envelope import Envelope
from hkos.abi.errors import Denied, KernelError
from hkos.abi.pages import Page
from hkos_userland.sdk import operations, protocol
from hkos_userland.sdk.cache import Cache
from hkos_userland.sdk.context import Context
from hkos_userland.sdk.memory import Memory
from hkos_userland.sdk.methods import Calls, blocking
from hkos_userland.sdk.operations import Narrowing, Operation

R = TypeVar("R")


class _Stream:
    """One socket. Whichever thread is waiting reads for all, so there is no thread of its own."""

    def __init__(
        self, stream: socket.socket, cache: Cache, reply: Callable[["_Stream", bytes], None]
    ) -> None:
        stream.setblocking(True)
        cache.attach(stream.fileno())
        self._cache, self._reply, self._arrival = cache, reply, select.poll()
        self._arrival.register(stream, select.POLLIN)
        self.socket, self.lost = stream, False
        self.inboxes: dict[int, deque[Envelope]] = {}
        self._frames, self._lock, self._reading = wire.Frames(), threading.RLock(), False
        self._news, self._waiters = threading.Condition(self._lock), 0
        # Over TCP, a call sent to a gate that has gone would seem to have been sent.
        self.hang_up = None if stream.family == socket.AF_UNIX else select.poll()
        if self.hang_up:
            self.hang_up.register(stream, select.POLLRDHUP)

    def receive(self, id: int) -> Envelope | None:
        inbox = self.inboxes[id]
        while True:
            with self._lock:
                while self._reading and not inbox:
                    self._waiters += 1
                    self._news.wait()
                if inbox or self.lost:
                    return inbox.popleft() if inbox else None
                self._reading = True
            try:
                self._read()
            finally:
                with self._lock:
                    self._reading = False
                    if self._waiters:
                        self._waiters = 0
                        self._news.notify_all()
            if inbox:
                return inbox.popleft()

    def close(self) -> None:
        self._cache.detach()
        self.socket.close()

    def _read(self) -> None:
        # Other threads may use the cache for as long as this waits, and one may close the socket.
        while self._cache.leases and self.socket.fileno() >= 0 and not self._arrival.poll(1000):
            pass
        try:
            self._cache.receiving.add(self)
            self._take()
        except BaseException:
            self._cache.drop()  # As from Ctrl-C, which may have cost it a recall.
            raise
        finally:
            self._cache.receiving.discard(self)

    def _take(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        self.lost = not data
        for envelope in map(protocol.decode, self._frames.feed(data)):
            if (inbox := self.inboxes.get(envelope.id)) is not None:
                inbox.append(envelope)
            elif reply := self._cache.hear(envelope):
                self._reply(self, reply)


class _Connection:
    def __init__(self, route: protocol.Route) -> None:
        self.route, self._sending = route, threading.RLock()
        self._stream: _Stream | None = None
        self._closed, self._cache = False, Cache()

    def get(self, key: str, domain: str | None, task: str) -> Page | None:
        copy = self._cache.find(name := (task, key, domain))
        return copy() if copy else self.call(self._cache.ask(name), task)

    def exchange(self, operation: Operation[R], task: str) -> Generator[str, None, R]:
        """Yields the parts of the answer, and returns the whole."""
        id, request = self.route.request(operation.call, task)
        stream, answer = self._send(id, request), None
        try:
            while (answer := stream.receive(id)) and answer.kind == "part":
                yield protocol.text(answer)
        finally:
            self._leave(stream, id, answer)
        return operation.read(protocol.result(operation.call, answer))

    def call(self, operation: Operation[R], task: str = "") -> R:
        id, request = self.route.request(operation.call, task)
        stream, answer = self._send(id, request), None
        try:
            answer = stream.receive(id)
        finally:
            self._leave(stream, id, answer)
        return operation.read(protocol.result(operation.call, answer))

    def _leave(self, stream: _Stream, id: int, last: Envelope | None) -> None:
        del stream.inboxes[id]
        if last is None or last.kind == "part":
            with self._sending, suppress(OSError):
                stream.socket.sendall(protocol.cancellation(id), socket.MSG_NOSIGNAL)

    def _reply(self, stream: _Stream, message: bytes) -> None:
        # A sender may be waiting for this thread to read. The lease is brief, and can run out.
        if self._sending.acquire(blocking=False):
            try:
                with suppress(OSError):
                    sent = stream.socket.send(message, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                    if rest := message[sent:]:
                        stream.socket.sendall(rest, socket.MSG_NOSIGNAL)
            finally:
                self._sending.release()

    def close(self) -> None:
        with self._sending:
            if not self._closed:
                self._closed = True
                if self._stream:
                    self._stream.close()

    def _send(self, id: int, request: bytes) -> _Stream:
        with self._sending:
            if self._closed:
                raise Denied("this task is closed; start a new task")
            stream = self._stream
            if stream and not (stream.lost or (stream.hang_up and stream.hang_up.poll(0))):
                try:
                    return self._send_on(stream, id, request)
                except ConnectionError:
                    pass  # The gate cannot have seen the whole call, so the next one may have it.
            if self._stream:
                self._stream.close()
                self._stream = None
            self._stream = _Stream(self.route.open(), self._cache, self._reply)
            with suppress(ConnectionError):
                self._send_on(self._stream, id, request)
            return self._stream

    @staticmethod
    def _send_on(stream: _Stream, id: int, request: bytes) -> _Stream:
        stream.inboxes[id] = deque()
        try:
            stream.socket.sendall(request, socket.MSG_NOSIGNAL)
        except BaseException:
            # After half a frame, as from Ctrl-C, nothing more can be said on this socket.
            stream.lost = True
            with suppress(OSError):
                stream.socket.shutdown(socket.SHUT_RDWR)
            raise
        return stream


class TextStream:
    """A reply's text, piece by piece. Leaving early stops the model."""

    reply: Reply
    """The whole reply, once the last piece has been read."""

    def __init__(self, exchange: Generator[str, None, Reply]) -> None:
        self._exchange = exchange

    def __iter__(self) -> Iterator[str]:
        self.reply = yield from self._exchange


class Task(protocol.Handle, Calls):
    """One run of an agent. It ends when it is closed, or when its program does."""

    def __init__(self, connection: _Connection, started: syscalls.Started, *, root: bool) -> None:
        super().__init__(started, connection.route, root=root)
        Calls.__init__(self, connection, self.id)
        self._connection = connection
        self.memory, self.ctx = Memory(connection, self.id), Context(connection, self.id)

    llm_infer = blocking(operations.llm_infer)
    tools = blocking(operations.tools)
    tool_invoke = blocking(operations.tool_invoke)
    irrev_commit = blocking(operations.irrev_commit)
    appeal = blocking(operations.appeal)
    mem_read = blocking(operations.mem_read)
    mem_entry = blocking(operations.mem_entry)
    mem_write = blocking(operations.mem_write)
    checkpoint = blocking(operations.checkpoint)
    restore = blocking(operations.restore)

    def llm_stream(
        self, messages: operations.Messages = (), **options: Unpack[operations.Options]
    ) -> TextStream:
        """Like `llm_infer`, but the text comes as it is written."""
        return TextStream(
            self._connection.exchange(operations.llm_stream(messages, **options), self.id)
        )

    def fork(self, **narrowing: Unpack[Narrowing]) -> "Task":
        """A child task, which holds at most what this one does, and spends from its budgets."""
        started = self._connection.call(operations.fork(**narrowing), self.id)
        return Task(self._connection, started, root=False)

    def close(self) -> None:
        """End this task and all that were forked from it."""
        with suppress(KernelError):
            self._connection.call(operations.EXIT, self.id)
        self._connection.route.tasks.discard(self.id)
        if self._root:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(key: str | None = None, **narrowing: Unpack[Narrowing]) -> Task:
    """Start a task (`ctx_alloc`) as the agent that `key`, or `$HKOS_KEY`, belongs to.

    Under `hkos run` no key is needed: this gives the run's task, or with any keyword a child of it.
    """
    operation = operations.ctx_alloc(**narrowing)
    connection = _Connection(protocol.Route(key))
    try:
        return Task(connection, connection.call(operation), root=True)
    except BaseException:
        connection.close()
        raise
