"""Starting a keeper and reading its answer, in two steps, so that a caller need not block."""

import os
import socket
import subprocess
from typing import IO, Any

from msgspec import msgpack

from hkos import python, wire
from hkos_sandbox._plan import LANDLOCK_VARIABLE, TIER_VARIABLE, Plan, Probe, Refused

Stream = int | IO[Any] | None

_MAX_PORTS = 16


def begin(
    plan: Plan, stdin: Stream, stdout: Stream, stderr: Stream
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """The keeper, and its channel. Read that to its end, and give the bytes to `confirm`."""
    if not plan.argv:
        raise Refused("there is no program to run")
    lowered = os.environ.keys() & {TIER_VARIABLE, LANDLOCK_VARIABLE}
    ours, theirs = socket.socketpair()
    # Unlike the parent-death signal, this follows the process and not the calling thread.
    caller = os.pidfd_open(os.getpid())
    try:
        fds = (theirs.fileno(), caller)
        keeper = subprocess.Popen(
            python.module("hkos_sandbox._keeper", *map(str, fds)),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(*fds, *plan.pass_fds),
            cwd="/",
            env={"LANG": "C.UTF-8"} | {name: os.environ[name] for name in lowered},
        )
        theirs.close()
        ours.sendall(msgpack.encode(plan))
        ours.shutdown(socket.SHUT_WR)
    except OSError as error:
        ours.close()
        raise Refused(f"cannot start the sandbox: {error}") from error
    finally:
        theirs.close()
        os.close(caller)
    return keeper, ours


def reports(answer: bytes) -> list[Probe | str]:
    return [msgpack.decode(body, type=Probe | str) for body in wire.Frames().feed(answer)]


def confirm(answer: bytes) -> Probe:
    """The tier in which the program now runs. Raises `Refused` if it does not run."""
    *_, last = "the sandbox died while it was being set up", *reports(answer)
    if isinstance(last, str):
        raise Refused(last)
    return last


def receive(channel: socket.socket) -> tuple[bytes, list[socket.socket]]:
    """The next part of the answer, which is empty at its end, and any listeners that came with it.

    Those come all at once, in the order of `Plan.ports`.
    """
    data, fds, _, _ = socket.recv_fds(channel, 1 << 16, _MAX_PORTS)
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, [socket.socket(fileno=fd) for fd in fds]


def read_all(channel: socket.socket) -> bytes:
    with channel, channel.makefile("rb") as stream:
        try:
            return stream.read()
        except ConnectionResetError:  # the keeper died before it read the plan
            return b""
