"""Answers one request, in a process that was forked for it and ends with it."""

import logging
import os
import pkgutil
import resource
import signal
import socket
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from msgspec import DecodeError, msgpack

from hkos import wire
from hkos.abi.envelope import Envelope, unwrap
from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos.abi.policy import Policy
from hkos.home import Home
from hkos.reader import queries
from hkos.reader.protocol import line
from hkos.reader.standing import AskStanding
from hkos_sandbox import selfconfine
from hkos_userland.forensics.reader import reading
from hkos_userland.forensics.view import View
from hkos_userland.forensics.viewer import Viewer

MAX_REQUEST_BYTES = 64 << 10
REQUEST_S = 5
CPU_S = 300
MEMORY_BYTES = 2 << 30
UNREAD_S = 600
"""How long an answer may wait to be read, as it does behind a pager."""

for _module in pkgutil.iter_modules(queries.__path__, f"{queries.__name__}."):
    import_module(_module.name)
_KINDS: list[type[Any]] = [AskStanding, *queries.Query.__subclasses__()]
REQUESTS = {kind.__name__: kind for kind in _KINDS}


def answer(stream: socket.socket, home: Home, policy: Policy, viewer: Viewer) -> None:
    _confine(home)
    with stream.makefile("wb") as out:
        try:
            for row in _rows(_request(stream), home, policy, viewer):
                out.write(line("row", row))
            out.write(line("end"))
        except KernelError as error:
            out.write(line("error", error.refusal()))
        except (ConnectionError, TimeoutError):
            raise
        except Exception:
            # Its text may hold what the asker is not to see.
            logging.exception("a query failed")
            fault = Unavailable.because("the reader failed; an operator can see why in its log")
            out.write(line("error", fault))


def _confine(home: Home) -> None:
    """Not in the parent: this may enter a user namespace, from which all peers look alike."""
    os.nice(10)  # Agents' calls come first.
    for kind, most in ((resource.RLIMIT_CPU, CPU_S), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        if not 0 <= resource.getrlimit(kind)[1] <= most:
            resource.setrlimit(kind, (most, most))
    needed = [home.audit, home.payloads, home.keys, home.witness, home.links]
    needed += [folder for folder in (home.snapshots, home.index) if folder.exists()]
    selfconfine.restrict_files(read=list(map(str, needed)), write=[], hide=[str(home.root)])
    selfconfine.restrict_calls(network=False)


def _request(stream: socket.socket) -> Any:
    signal.alarm(REQUEST_S)  # It kills, however slowly the bytes are dripped.
    frames, found = wire.Frames(MAX_REQUEST_BYTES), None
    while found is None:
        if not (data := stream.recv(MAX_REQUEST_BYTES)):
            raise ConnectionResetError
        found = next(frames.feed(data), None)
    signal.alarm(0)
    stream.settimeout(UNREAD_S)
    try:
        return unwrap(msgpack.decode(found, type=Envelope), REQUESTS)
    except (DecodeError, UnicodeError, RecursionError):
        raise Invalid("a request must be [id, kind, body] in msgpack") from None


def _rows(request: Any, home: Home, policy: Policy, viewer: Viewer) -> Iterator[object]:
    if isinstance(request, AskStanding):
        yield request.answer(home, policy, viewer)
        return
    with reading(home) as reader:
        yield from request.rows(View(reader, viewer))
