"""What the blocking and the asynchronous client share: finding the gate, and its wire form."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from msgspec import msgpack

from hkos import wire
from hkos.abi import syscalls
from hkos.abi.envelope import Envelope, answer_type, wrap
from hkos.abi.errors import Denied, InDoubt, Invalid, KernelError, Refusal, Unavailable
from hkos.home import Home, address

F = TypeVar("F", bound=Callable[..., object])

LOGIN_S = 15
INHERITED = "HKOS_GATE_FD"
"""Names a descriptor that is already connected and logged in. A confined agent gets one."""

_inherited_is_taken = threading.Lock()

decode = msgpack.Decoder(Envelope).decode


class Route:
    """How one client reaches the gate, and what it must say there each time that it does."""

    def __init__(self, key: str | None) -> None:
        self.key = (key or os.environ.get("HKOS_KEY") or "").strip()
        self.inherited = not self.key and INHERITED in os.environ
        if not (self.key or self.inherited):
            raise Denied("no key was given; make one with hkos key create AGENT, and pass it")
        if self.inherited and not _inherited_is_taken.acquire(blocking=False):
            raise Invalid("a confined agent has one connection; use task.fork() for more tasks")
        self.tasks: set[str] = set()
        self._path = Path(os.environ.get("HKOS_SOCKET") or Home.find().gate_socket)
        # A connection that is handed on keeps no id of its earlier holder's.
        self._ids = itertools.count(time.time_ns())

    def open(self) -> socket.socket:
        """A blocking socket, logged in, that holds all this client's tasks."""
        if self.inherited:
            if self.tasks:
                raise Unavailable("the kernel closed this agent's connection; start it again")
            return socket.socket(fileno=os.dup(int(os.environ[INHERITED])))
        stream, login = socket.socket(socket.AF_UNIX), syscalls.Login(self.key, list(self.tasks))
        try:
            with address(self._path) as name:
                stream.connect(name)
            stream.settimeout(LOGIN_S)
            stream.sendall(self.request(login, "")[1])
            frames = wire.Frames()
            while not (answers := list(frames.feed(data := stream.recv(1 << 16)))):
                if not data:
                    raise ConnectionResetError("it hung up")
            result(login, decode(answers[0]))
        except OSError as error:
            stream.close()
            raise Unavailable(f"no kernel answers at {self._path} ({error}); run hkos up") from None
        except KernelError:
            stream.close()
            raise
        stream.settimeout(None)
        return stream

    def close(self) -> None:
        if self.inherited:
            _inherited_is_taken.release()

    def request(self, call: syscalls.Syscall[Any], task: str) -> tuple[int, bytes]:
        id = next(self._ids)
        try:
            body = msgpack.encode(wrap(id, syscalls.NAMES[type(call)], call, task))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise Invalid(f"this call cannot be sent: {error}") from None
        if len(body) > wire.MAX_FRAME_BYTES:
            raise Invalid(
                f"a call of {len(body)} bytes is past the limit of {wire.MAX_FRAME_BYTES}"
            )
        return id, wire.frame(body)


def cancellation(id: int) -> bytes:
    return wire.frame(msgpack.encode(wrap(id, "cancel", None)))


def text(part: Envelope) -> str:
    return msgpack.decode(part.body, type=str)


def result(call: syscalls.Syscall[Any], answer: Envelope | None) -> Any:
    """What `call` returned. No answer means that the connection was lost."""
    if answer is None and isinstance(call, syscalls.ToolInvoke):
        raise InDoubt(
            f"the kernel went away while {call.tool} was under way; if it is irreversible, call"
            " again only with the same idempotency key"
        )
    if answer is None:
        raise Unavailable("the kernel went away during this call; see hkos status, and retry")
    if answer.kind == "error":
        raise msgpack.decode(answer.body, type=Refusal).error()
    return msgpack.decode(answer.body, type=answer_type(type(call)))


def named_after(operation: Callable[..., object], method: F) -> F:
    """So that `help` shows a task's methods as the operations that they are."""
    method.__name__, method.__doc__ = operation.__name__, operation.__doc__
    return method


class Handle:
    """A task, as the SDK knows it."""

    def __init__(self, started: syscalls.Started, route: Route, *, root: bool) -> None:
        self.id = started.task
        self.agent = started.agent
        self.domain = started.domain
        self._root = root
        route.tasks.add(self.id)

    def __repr__(self) -> str:
        return f"<task {self.id} of {self.agent}>"
