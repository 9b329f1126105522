"""One call to a tool, in its sandbox. Nothing that comes back is trusted."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Raw, json, msgpack

from hkos.abi.errors import Invalid, ToolFailed
from hkos.abi.tools import Failed, Open, Ready, Returned, Unstartable
from hkos_fastpath.line import Connection, Line

CALLS_PER_SANDBOX = 64
START_S = 60
GRACE_S = 5
"""A sandbox enforces its tool's time limit. This much later, the sandbox is given up on too."""

_BROKEN = (OSError, ValueError, RecursionError, Invalid)


class Waiting:
    """A tool that has started, and waits for its arguments."""

    def __init__(self, connection: Connection, ready: Ready) -> None:
        self._connection, self.ready = connection, ready

    async def run(self, args: bytes, timeout_s: float) -> Returned | Failed:
        self._connection.send(args)
        try:
            async with asyncio.timeout(timeout_s + GRACE_S):
                frame = await self._connection.receive()
            result: Returned | Failed = msgpack.decode(frame, type=Returned | Failed)
            if isinstance(result, Returned):
                json.decode(result.json.decode(), type=Raw)
        except TimeoutError:
            return Failed(f"it ran past its time limit of {timeout_s:g} s")
        except _BROKEN:
            return Failed("its sandbox ended without a result")
        return result


class Sandboxes:
    def __init__(self, spawner: Line) -> None:
        self._spawner = spawner
        self._places: dict[Open, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CALLS_PER_SANDBOX)
        )

    @asynccontextmanager
    async def open(self, domain: str, tool: str) -> AsyncIterator[Waiting]:
        """Raises ToolFailed if the tool cannot start. Leaving kills it."""
        wanted = Open(domain, tool)
        async with self._places[wanted], self._spawner.dial(msgpack.encode(wanted)) as connection:
            try:
                async with asyncio.timeout(START_S):
                    greeting = msgpack.decode(await connection.receive(), type=Ready | Unstartable)
            except _BROKEN:
                greeting = Unstartable("its sandbox did not answer; see hkos doctor")
            if isinstance(greeting, Unstartable):
                raise ToolFailed(f"{tool} could not start: {greeting.reason[:2000]}")
            yield Waiting(connection, greeting)
