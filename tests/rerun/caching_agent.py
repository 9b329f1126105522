"""Prints what each read gave, some of which came from the cache."""

import asyncio
import sys
import time

import hkos

KEY = "shared/flag"


def show(task, times=1):
    print([(page := task.memory.get(KEY)) and page.value for _ in range(times)])


async def together():
    async with hkos.aconnect(goal="together") as task:
        print([page.value for page in await asyncio.gather(*map(task.memory.get, [KEY] * 3))])


with hkos.connect() as task:
    task.tool_invoke("lookup", {"order": "A1"})
    show(task, 3)
    task.mem_write(KEY, 1)
    show(task, 5)
    print(task.mem_read(KEY))
    show(task)
    time.sleep(float(sys.argv[1]))  # Whether a lease outlasts this must make no difference.
    show(task, 2)
    with task.fork(reads=["other"]) as child:
        for _ in range(2):
            try:
                show(child)
            except hkos.Denied:
                print("denied")
    task.mem_write(KEY, 2)
    show(task, 4)
    asyncio.run(together())
    task.mem_write(KEY, None)
