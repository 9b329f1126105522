"""The body of every kernel process: `python -m hkos.process`.

Standard input carries the `Boot` message and is then a lifeline. When the supervisor closes it, or
dies, the process stops in good order.
"""

import asyncio
import gc
import logging
import os
import sys
from contextlib import AsyncExitStack
from importlib import import_module
from types import ModuleType

import uvloop
from msgspec import msgpack

from hkos import wire
from hkos.placement import CORE, FAST_PATH, MODES, Boot
from hkos.router import Router

# Imported by name, so that a process loads only the layer that it runs.
LAYERS = {"hkos_tcb.boot": CORE, "hkos_fastpath.boot": FAST_PATH}


def main() -> None:
    boot = msgpack.decode(wire.receive(sys.stdin.buffer), type=Boot)
    logging.basicConfig(format=f"%(asctime)s {boot.process}: %(message)s")
    services = set(MODES[boot.mode].processes[boot.process])
    layers = [import_module(name) for name, held in LAYERS.items() if services & set(held)]
    if not services & set(CORE):
        layers[0].confine(boot)  # before there is an event loop, or a thread
    try:
        uvloop.new_event_loop().run_until_complete(run(boot, layers))
    except SystemExit as halt:
        logging.error("%s", halt)
        os._exit(1)
    os._exit(0)  # All is on disk. No thread or finaliser may keep a successor waiting.


async def run(boot: Boot, layers: list[ModuleType]) -> None:
    router = Router(MODES[boot.mode], boot.process)
    gc.disable()  # A large state is built faster when nothing scans it as it grows.
    async with AsyncExitStack() as stack:
        running = [await stack.enter_async_context(layer.start(boot, router)) for layer in layers]
        router.open()
        for serving in filter(None, running):  # what a layer does once its links are open
            await serving()
        # Calls make almost no cycles, so the collector need not look at them so often.
        gc.freeze()
        gc.set_threshold(5000)
        gc.enable()
        os.write(boot.ready_fd, b".")
        cut = asyncio.Event()
        asyncio.get_running_loop().add_reader(0, cut.set)
        await cut.wait()
        asyncio.get_running_loop().remove_reader(0)


if __name__ == "__main__":
    main()
