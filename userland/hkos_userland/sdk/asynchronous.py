"""The asyncio SDK. Cancelling a call stops its work in the kernel, unless it is an effect."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack, cast

from hkos import wire
from hkos.abi import syscalls
from hkos.abi.chat import Reply
from hkos.abi.envelope import Envelope
from hkos.abi.errors import Denied, KernelError
from hkos.abi.pages import Page
from hkos_userland.sdk import operations, protocol
from hkos_userland.sdk.cache import Cache
from hkos_userland.sdk.context import AsyncContext
from hkos_userland.sdk.memory import AsyncMemory
from hkos_userland.sdk.methods import AsyncCalls, awaitable
from hkos_userland.sdk.operations import Narrowing, Operation

R = TypeVar("R")

Deliver = Callable[[Envelope | None], None]

TURN_S = 0.001
"""How long cached reads may keep the event loop from its other work."""


class _Stream(asyncio.Protocol):
    def __init__(self, cache: Cache) -> None:
        self.waiting: dict[int, Deliver] = {}
        self._frames, self._cache = wire.Frames(), cache

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for envelope in map(protocol.decode, self._frames.feed(data)):
            take = self.waiting.get if envelope.kind == "part" else self.waiting.pop
            if envelope.id in self.waiting and (deliver := take(envelope.id)):
                deliver(envelope)
            elif (reply := self._cache.hear(envelope)) and not self.transport.is_closing():
                self.transport.write(reply)

    def connection_lost(self, _: Exception | None) -> None:
        self._cache.detach()
        while self.waiting:
            self.waiting.popitem()[1](None)

    def withdraw(self, id: int) -> None:
        """Cancel call `id`, if it has not been answered."""
        if self.waiting.pop(id, None) and not self.transport.is_closing():
            self.transport.write(protocol.cancellation(id))


class _Connection:
    def __init__(self, route: protocol.Route) -> None:
        self.route, self._opening = route, asyncio.Lock()
        self._stream: _Stream | None = None
        self._closed, self._cache, self._turn_ends = False, Cache(), 0.0

    async def get(self, key: str, domain: str | None, task: str) -> Page | None:
        if time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)  # The caller may be waiting, in a loop, for a write of its own.
            self._turn_ends = time.monotonic() + TURN_S
        copy = self._cache.find(name := (task, key, domain))
        return copy() if copy else await self.call(self._cache.ask(name), task)

    async def call(self, operation: Operation[R], task: str = "") -> R:
        answer: asyncio.Future[Envelope | None] = asyncio.get_running_loop().create_future()

        def deliver(envelope: Envelope | None) -> None:
            if not answer.cancelled():
                answer.set_result(envelope)

        stream, id = await self.send(operation, task, deliver)
        try:
            return operation.read(protocol.result(operation.call, await answer))
        finally:
            stream.withdraw(id)

    async def send(
        self, operation: Operation[Any], task: str, deliver: Deliver
    ) -> tuple[_Stream, int]:
        id, request = self.route.request(operation.call, task)
        if self._closed:
            raise Denied("this task is closed; start a new task")
        while self._stream is None or self._stream.transport.is_closing():
            await self._open()
        self._stream.waiting[id] = deliver
        self._stream.transport.write(request)
        return self._stream, id

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._cache.detach()
            if self._stream:
                self._stream.transport.close()

    async def _open(self) -> None:
        async with self._opening:
            if self._stream is None or self._stream.transport.is_closing():
                stream = await asyncio.to_thread(self.route.open)
                loop = asyncio.get_running_loop()
                transport, self._stream = await loop.create_connection(
                    lambda: _Stream(self._cache), sock=stream
                )
                if not transport.is_closing():
                    self._cache.attach(transport.get_extra_info("socket").fileno())


class AsyncTextStream:
    """A reply's text, piece by piece. Leaving early stops the model."""

    reply: Reply
    """The whole reply, once the last piece has been read."""

    def __init__(self, connection: _Connection, operation: Operation[Reply], task: str) -> None:
        self._connection, self._operation, self._task = connection, operation, task

    async def __aiter__(self) -> AsyncIterator[str]:
        inbox = asyncio.Queue[Envelope | None]()
        stream, id = await self._connection.send(self._operation, self._task, inbox.put_nowait)
        try:
            while (answer := await inbox.get()) and answer.kind == "part":
                yield protocol.text(answer)
        finally:
            stream.withdraw(id)
        self.reply = protocol.result(self._operation.call, answer)


class AsyncTask(protocol.Handle, AsyncCalls):
    """One run of an agent. It ends when it is closed, or when its program does."""

    def __init__(self, connection: _Connection, started: syscalls.Started, *, root: bool) -> None:
        super().__init__(started, connection.route, root=root)
        AsyncCalls.__init__(self, connection, self.id)
        self._connection = connection
        self.memory, self.ctx = AsyncMemory(connection, self.id), AsyncContext(connection, self.id)

    llm_infer = awaitable(operations.llm_infer)
    tools = awaitable(operations.tools)
    tool_invoke = awaitable(operations.tool_invoke)
    irrev_commit = awaitable(operations.irrev_commit)
    appeal = awaitable(operations.appeal)
    mem_read = awaitable(operations.mem_read)
    mem_entry = awaitable(operations.mem_entry)
    mem_write = awaitable(operations.mem_write)
    checkpoint = awaitable(operations.checkpoint)
    restore = awaitable(operations.restore)

    def llm_stream(
        self, messages: operations.Messages = (), **options: Unpack[operations.Options]
    ) -> AsyncTextStream:
        """Like `llm_infer`, but the text comes as it is written."""
        return AsyncTextStream(
            self._connection, operations.llm_stream(messages, **options), self.id
        )

    def fork(self, **narrowing: Unpack[Narrowing]) -> "Starting":
        """A child task, which holds at most what this one does, and spends from its budgets."""
        return Starting(self._connection, operations.fork(**narrowing), self.id)

    async def close(self) -> None:
        """End this task and all that were forked from it."""
        try:
            with suppress(KernelError):
                await self._connection.call(operations.EXIT, self.id)
        finally:
            self._connection.route.tasks.discard(self.id)
            if self._root:
                self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Starting(Coroutine[Any, Any, AsyncTask]):
    """A task about to start. Await it, or enter it with `async with`."""

    def __init__(
        self, connection: _Connection, operation: Operation[syscalls.Started], parent: str
    ):
        self._start = self._run(connection, operation, parent)

    @staticmethod
    async def _run(
        connection: _Connection, operation: Operation[syscalls.Started], parent: str
    ) -> AsyncTask:
        try:
            return AsyncTask(connection, await connection.call(operation, parent), root=not parent)
        except BaseException:
            if not parent:
                connection.close()
            raise

    def send(self, value: Any) -> Any:
        return self._start.send(value)

    def throw(self, *error: Any) -> Any:
        return self._start.throw(*error)

    def close(self) -> None:
        self._start.close()

    def __await__(self) -> Generator[Any, None, AsyncTask]:
        return self._start.__await__()

    async def __aenter__(self) -> AsyncTask:
        self._task = await self._start
        return self._task

    async def __aexit__(self, *_: object) -> None:
        await self._task.close()


def aconnect(key: str | None = None, **narrowing: Unpack[Narrowing]) -> Starting:
    """Start a task (`ctx_alloc`) as the agent that `key`, or `$HKOS_KEY`, belongs to."""
    operation = operations.ctx_alloc(**narrowing)
    return Starting(_Connection(protocol.Route(key)), operation, "")
