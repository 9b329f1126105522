"""The operator's socket. It takes only verbs that change state, and only from the kernel's user."""

import asyncio
import os
import socket
import struct
from contextlib import closing, suppress
from functools import partial

from msgspec import msgpack

from hkos import wire
from hkos.abi import core
from hkos.abi.envelope import Envelope
from hkos.home import Home
from hkos.link import respond
from hkos.router import Router

_VERBS: tuple[type, ...] = (
    core.CreateKey,
    core.RevokeKey,
    core.Revoke,
    core.End,
    core.Accept,
    core.Sign,
)
_VERBS += core.Reload, core.Rule, core.Resolve, core.TopUp
VERBS = {verb.__name__: verb for verb in _VERBS}
MAX_REQUEST_BYTES = 16 << 20


async def listen(home: Home, router: Router) -> asyncio.Server:
    # By a name relative to the run folder, since the whole path may be too long for an address.
    return await asyncio.start_unix_server(partial(_serve, router), home.operator_socket.name)


async def _serve(
    router: Router, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    allowed = VERBS if struct.unpack("iII", peer)[1] in (0, os.getuid()) else {}
    with closing(writer), suppress(EOFError, OSError, ValueError):
        size = min(int.from_bytes(await reader.readexactly(4)), MAX_REQUEST_BYTES)
        request = msgpack.decode(await reader.readexactly(size), type=Envelope)
        writer.write(wire.frame(msgpack.encode(await respond(request, allowed, router.call))))
