"""The operator's socket. It takes only verbs that change state, and knows its caller by uid.

This says which verbs a user may send at all. Each service then judges whose domain a verb touches.
"""

import asyncio
import os
import socket
import struct
from collections import Counter
from contextlib import closing, suppress

from msgspec import msgpack
from msgspec.structs import replace

from hkos import wire
from hkos.abi import core
from hkos.abi.envelope import Envelope
from hkos.abi.errors import Denied
from hkos.home import Home
from hkos.link import respond
from hkos.router import Router
from hkos_tcb.capabilities import Capabilities

FOR_MEMBERS: set[type] = {core.Launch, core.End, core.Pause, core.Attest, core.Revoke, core.Sign}
FOR_MEMBERS |= {core.CreateKey, core.RevokeKey, core.Rule, core.Resolve}
FOR_OPERATORS = FOR_MEMBERS | {core.TopUp, core.Accept}
FOR_OWNER = FOR_OPERATORS | {core.Reload, core.Declare, core.Rotate}
VERBS = {verb.__name__: verb for verb in FOR_OWNER}
MAX_CONNECTIONS_PER_USER = 512
MAX_MEMBER_BYTES, MAX_STRANGER_BYTES = 1 << 20, 1 << 16
REQUEST_S = 10


async def listen(home: Home, router: Router, state: Capabilities) -> asyncio.Server:
    connections = Counter[int]()

    def verbs(uid: int) -> set[type]:
        if uid in state.policy.operators:
            return FOR_OWNER if uid in (0, os.getuid()) else FOR_OPERATORS
        roles = (*state.policy.users.values(), *state.policy.approvers.values())
        return FOR_MEMBERS if any(uid in role for role in roles) else set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        connections[uid := struct.unpack("iII", peer)[1]] += 1

        async def obey(verb: core.End) -> object:
            if type(verb) not in verbs(uid):
                raise Denied(f"the policy does not let uid {uid} do this; ask an operator")
            return await router.call(replace(verb, uid=uid))

        with closing(writer), suppress(EOFError, OSError, ValueError, RecursionError):
            async with asyncio.timeout(REQUEST_S * (connections[uid] <= MAX_CONNECTIONS_PER_USER)):
                size = int.from_bytes(await reader.readexactly(4))
                most = MAX_MEMBER_BYTES if verbs(uid) else MAX_STRANGER_BYTES
                size = min(size, wire.MAX_FRAME_BYTES if verbs(uid) is FOR_OWNER else most)
                request = msgpack.decode(await reader.readexactly(size), type=Envelope)
            writer.write(wire.frame(msgpack.encode(await respond(request, VERBS, obey))))
        connections[uid] -= 1

    # By a name relative to the run folder, since the whole path may be too long for an address.
    name = home.operator_socket.relative_to(home.run)
    server = await asyncio.start_unix_server(serve, name, backlog=MAX_CONNECTIONS_PER_USER)
    name.chmod(0o666)  # Its folder says who can reach it.
    return server
