"""Turns an operation into a method of a task, or of one of its groups of calls."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from hkos.abi.pages import Page
from hkos_userland.sdk.operations import Operation

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])


class Connection(Protocol):
    def call(self, operation: Operation[R], task: str) -> R: ...

    def get(self, key: str, domain: str | None, task: str) -> Page | None: ...


class AsyncConnection(Protocol):
    async def call(self, operation: Operation[R], task: str) -> R: ...

    async def get(self, key: str, domain: str | None, task: str) -> Page | None: ...


class Calls:
    def __init__(self, connection: Connection, task: str) -> None:
        self._line, self._task = connection, task


class AsyncCalls:
    def __init__(self, connection: AsyncConnection, task: str) -> None:
        self._line, self._task = connection, task


def blocking(build: Callable[P, Operation[R]]) -> Callable[Concatenate[Calls, P], R]:
    def method(self: Calls, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._line.call(build(*args, **kwargs), self._task)

    return _named_after(build, method)


def awaitable(
    build: Callable[P, Operation[R]],
) -> Callable[Concatenate[AsyncCalls, P], Coroutine[Any, Any, R]]:
    async def method(self: AsyncCalls, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._line.call(build(*args, **kwargs), self._task)

    return _named_after(build, method)


def _named_after(operation: Callable[..., object], method: F) -> F:
    """So that `help` shows the methods as the operations that they are."""
    method.__name__, method.__doc__ = operation.__name__, operation.__doc__
    return method
