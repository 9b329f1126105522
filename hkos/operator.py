"""The client of the core's operator socket."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import msgpack

from hkos import wire
from hkos.abi.core import Call
from hkos.abi.envelope import Envelope, answer_type, wrap
from hkos.abi.errors import Denied, Invalid, Refusal, Unavailable
from hkos.address import address
from hkos.home import Home
from hkos.supervisor import status

R = TypeVar("R")

RESTART_S = 5
ANSWER_S = 30


def ask(home: Home, verb: Call[R]) -> R:
    frames: list[bytes] = []
    with send(home, home.operator_socket, verb, ANSWER_S) as stream, suppress(ConnectionError):
        cutter = wire.Frames()
        while not frames and (data := stream.recv(1 << 16)):
            frames += cutter.feed(data)
    if not frames:
        raise Unavailable(
            "the core went away before it answered; see hkos audit log for what it did"
        )
    answer = msgpack.decode(frames[0], type=Envelope)
    if answer.kind == "error":
        raise msgpack.decode(answer.body, type=Refusal).error()
    result: R = msgpack.decode(answer.body, type=answer_type(type(verb)))
    return result


def send(home: Home, door: Path, request: object, patience_s: float) -> socket.socket:
    """The stream on which the answer will come."""
    try:
        frame = wire.frame(msgpack.encode(wrap(1, type(request).__name__, request)))
    except UnicodeError:
        raise Invalid("an argument is not valid UTF-8") from None
    stream = _connect(home, door)
    stream.settimeout(patience_s)
    with suppress(ConnectionError):  # A refusal may come before the request is read.
        stream.sendall(frame, socket.MSG_NOSIGNAL)
    return stream


def _connect(home: Home, door: Path) -> socket.socket:
    deadline = time.monotonic() + RESTART_S
    while status.read(home):
        stream = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError), address(door) as name:
            if stream.connect_ex(name) == 0:
                return stream
        stream.close()
        if time.monotonic() > deadline:
            raise Unavailable("the kernel's core is away; see hkos status")
        time.sleep(0.02)
    raise not_running(home)


def inside(home: Home, deed: str) -> Home:
    """For what takes the state folder itself."""
    if home.guest:
        raise Denied(f"only root and the user who owns {home.root} may {deed}")
    return home


def not_running(home: Home) -> Unavailable:
    if home.guest:
        return Unavailable(
            f"{home.root} is another user's, and no kernel there serves others now; ask its owner"
        )
    shared = "" if home.root.exists() else ", or if this host has a shared one, ask its operator"
    return Unavailable(f"no kernel is running in {home.root}; start one with hkos up{shared}")
