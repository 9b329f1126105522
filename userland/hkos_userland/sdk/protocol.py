"""What the blocking and the asynchronous client share: finding the gate, and its wire form."""

import itertools
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import msgpack

from hkos import dial, wire
from hkos.abi import runs, syscalls
from hkos.abi.envelope import Envelope, answer_type, wrap
from hkos.abi.errors import Denied, InDoubt, Invalid, Refusal, Unavailable
from hkos.address import address
from hkos.home import Home

LOGIN_S = 15

decode = msgpack.Decoder(Envelope).decode


class Route:
    """How one client reaches the gate, and what it must say there each time that it does."""

    def __init__(self, key: str | None) -> None:
        self._port = os.environ.get(runs.SDK_PORT_VARIABLE)
        self._line = os.environ.get(runs.SDK_LINE_VARIABLE)
        self.key = (key or os.environ.get("HKOS_KEY") or "").strip()
        if self._port or self._line:  # Under `hkos run`, the door says who is calling.
            self.key, self._path = runs.PLACEHOLDER_KEY, Path()
        elif self.key:
            self._path = Path(os.environ.get("HKOS_SOCKET") or Home.find().gate_socket)
        else:
            raise Denied("no key was given; make one with hkos key create AGENT, or use hkos run")
        self.tasks: set[str] = set()
        self._ids = itertools.count(1)

    def open(self) -> socket.socket:
        """A blocking socket, logged in, that holds all this client's tasks."""
        login = syscalls.Login(self.key, list(self.tasks))
        with ExitStack() as on_failure:
            try:
                stream = self._connect(on_failure)
                stream.settimeout(LOGIN_S)
                stream.sendall(self.request(login, "")[1])
                frames = wire.Frames()
                while not (answers := list(frames.feed(data := stream.recv(1 << 16)))):
                    if not data:
                        raise ConnectionResetError("it hung up")
                result(login, decode(answers[0]))
            except OSError as error:
                where = "this run's door" if self._port or self._line else self._path
                raise Unavailable(f"no kernel answers at {where} ({error}); run hkos up") from None
            on_failure.pop_all()
        stream.settimeout(None)
        return stream

    def _connect(self, on_failure: ExitStack) -> socket.socket:
        if self._line:
            line = socket.socket(fileno=os.dup(int(self._line)))
            with line, dial.dial(line, b"sdk") as dialled:
                dialled.settimeout(LOGIN_S)
                if (given := dial.answer(dialled)[1]) is None:
                    raise ConnectionResetError("it hung up")
            return on_failure.enter_context(given)
        if self._port:
            stream = on_failure.enter_context(socket.socket())
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.connect((runs.HOST, int(self._port)))
            return stream
        stream = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        with address(self._path) as name:
            stream.connect(name)
        return stream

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
