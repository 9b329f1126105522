"""The client of the core's operator socket."""

import socket
import time
from typing import TypeVar

from msgspec import msgpack

from hkos import wire
from hkos.abi.core import Call
from hkos.abi.envelope import Envelope, answer_type, wrap
from hkos.abi.errors import Refusal, Unavailable
from hkos.home import Home, address
from hkos.supervisor import status

R = TypeVar("R")

RESTART_S = 5
ANSWER_S = 30


def ask(home: Home, verb: Call[R]) -> R:
    with _connect(home) as stream:
        stream.settimeout(ANSWER_S)
        stream.sendall(wire.frame(msgpack.encode(wrap(1, type(verb).__name__, verb))))
        frames = list(wire.Frames().feed(stream.makefile("rb").read()))
    if not frames:
        raise Unavailable(
            "the core went away before it answered; see hkos audit log for what it did"
        )
    answer = msgpack.decode(frames[0], type=Envelope)
    if answer.kind == "error":
        raise msgpack.decode(answer.body, type=Refusal).error()
    result: R = msgpack.decode(answer.body, type=answer_type(type(verb)))
    return result


def _connect(home: Home) -> socket.socket:
    deadline = time.monotonic() + RESTART_S
    while status.read(home):
        stream = socket.socket(socket.AF_UNIX)
        with address(home.operator_socket) as name:
            if stream.connect_ex(name) == 0:
                return stream
        stream.close()
        if time.monotonic() > deadline:
            raise Unavailable("the kernel's core is away; see hkos status")
        time.sleep(0.02)
    raise not_running(home)


def not_running(home: Home) -> Unavailable:
    return Unavailable(f"no kernel is running in {home.root}; start one with hkos up")
