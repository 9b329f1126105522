"""Starts whichever of the fast path's services are placed in this process."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec import msgpack

from hkos.home import Home
from hkos.placement import CORE, FAST_PATH, Boot
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.settings import Settings
from hkos_sandbox import selfconfine

DRAIN_S = 10
"""At shutdown, how long effects that are under way get to end."""


def confine(boot: Boot) -> None:
    home = Home(Path(boot.home))
    if selfconfine.restrict_files(read=[], write=[str(home.links)], hide=[boot.home]) == "none":
        logging.warning(
            "this host cannot keep the fast path from the core's files; see hkos doctor"
        )
    selfconfine.restrict_escapes()


@asynccontextmanager
async def start(boot: Boot, router: Router) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    settings, here, background = (
        msgpack.decode(boot.fast_path, type=Settings),
        router.services,
        Background(),
    )
    # Imported only where they run: a process starts faster, and holds less.
    if "context" in here:
        from hkos_fastpath.context.consulting import ContextService
        from hkos_fastpath.memory.cache import Cache
        from hkos_fastpath.memory.service import SearchService

        cache = Cache(router)
        SearchService(router, cache, settings)
        ContextService(router, cache)
    if "tools" in here:
        from hkos_fastpath.tools.service import Tools

        Tools(router, settings, Home(Path(boot.home)), background)
    if "inference" in here:
        from hkos_fastpath.inference.service import Inference
        from hkos_fastpath.webhook import Webhook

        Inference(router, settings)
        Webhook(router, settings.webhook)
    if "gate" in here:
        from hkos_fastpath.gate.connecting import Connecting
        from hkos_fastpath.gate.gate import Gate
        from hkos_fastpath.gate.http.door import HttpDoor
        from hkos_fastpath.gate.reloading import reload
        from hkos_fastpath.gate.runs import Runs
        from hkos_fastpath.gate.socket_door import SocketDoor

        gate = Gate(router, settings.config, boot.policy, background)
        gate.table.on_reload = partial(reload, router, gate, settings.config, boot.policy)
        door, http = SocketDoor(gate), HttpDoor(gate, settings.config, background)
        proxy = Connecting(gate, settings.port)
        runs = Runs(
            gate, {"http": http.usher, "sdk": door.usher, "line": door.usher, "proxy": proxy.usher}
        )

    async def serving() -> None:
        # Once calls are restricted, this process can no longer connect to its neighbours.
        while not router.reaches(*FAST_PATH):
            await asyncio.sleep(0.005)
        if not set(here) & set(CORE):
            selfconfine.restrict_calls(network=here != ("context",))
        if "gate" in here:
            await door.open(socket.socket(fileno=settings.descriptors["gate"]))
            await http.open(socket.socket(fileno=settings.descriptors["http"]))
            runs.open(socket.socket(fileno=settings.descriptors["runs"]))
            await gate.attachment.ready.wait()

    yield serving
    if "gate" in here and (going := door.close() + http.close()) and router.reaches(*CORE):
        await asyncio.wait(going, timeout=DRAIN_S)
    if router.reaches(*CORE):
        await background.finish(DRAIN_S)
    if "gate" in here:
        await gate.close()
