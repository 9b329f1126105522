"""Reads and writes a few shared keys until it is killed, and logs each call's times."""

import asyncio
import itertools
import json
import os
import random
import sys
import threading
import time
from contextlib import suppress

import hkos
from hkos_userland.sdk.cache import Cache

style, prefix, path, *flags = sys.argv[1:]
log, counter = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), itertools.count()
if "deaf" in flags:
    Cache.hear = lambda *_: None


def note(*step):
    os.write(log, json.dumps(step).encode() + b"\n")


def plan():
    """A key, and a value to write to it or None."""
    key, value = f"{prefix}{random.randrange(3)}", f"{os.getpid()}.{next(counter)}"
    if random.random() > 0.01:
        return key, None, time.monotonic_ns()
    note(key, True, value, began := time.monotonic_ns(), None)
    return key, value, began


def work(task):
    while True:
        key, value, began = plan()
        with suppress(hkos.Unavailable):
            if value:
                task.mem_write(key, value)
            seen = value or ((page := task.memory.get(key)) and page.value)
            note(key, bool(value), seen, began, time.monotonic_ns())
        time.sleep(random.random() / 1000)


async def awork(task):
    while True:
        key, value, began = plan()
        with suppress(hkos.Unavailable):
            if value:
                await task.memory.put(key, value)
            seen = value or ((page := await task.memory.get(key)) and page.value)
            note(key, bool(value), seen, began, time.monotonic_ns())
        # Blocking leaves recalls unread, as a busy program would.
        time.sleep(random.random() / 2000)


async def amain():
    task = await hkos.aconnect()
    await asyncio.gather(awork(task), awork(await task.fork()))


if style == "async":
    asyncio.run(amain())
else:
    root = hkos.connect()
    threading.Thread(target=work, args=[root]).start()
    work(root)
