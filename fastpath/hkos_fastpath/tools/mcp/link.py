"""Keeps one domain connected to one server: from first use, and again after each failure."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from msgspec import json, msgpack

from hkos.abi.errors import Invalid, ToolFailed
from hkos.abi.tools import Open
from hkos_fastpath.calls import Shelf
from hkos_fastpath.line import Line
from hkos_fastpath.tools.mcp.health import Health, Report
from hkos_fastpath.tools.mcp.loading import load
from hkos_policies.schema import Mcp

if TYPE_CHECKING:
    from hkos_fastpath.tools.mcp.session import Session

MIN_START_S = 20
RETRY_S = 1
"""A server that fails to start is left alone for this long."""
STORY_S = 2
MAX_CAUSE_CHARS = 2000
MIN_SECRET_CHARS = 12
"""A shorter key may be a common word, and hiding that would garble results."""


class Link:
    def __init__(
        self,
        domain: str,
        name: str,
        server: Mcp,
        key: str | None,
        spawner: Line,
        health: Health,
        on_change: Callable[[Shelf], None],
    ) -> None:
        self._domain, self._name, self._server, self._key = domain, name, server, key
        self._spawner, self._health, self._on_change = spawner, health, on_change
        self._session: asyncio.Future[Session | str] | None = None
        """The connection, or why there could be none."""
        self._keeping: asyncio.Task[None] | None = None
        self.calls = 0
        """How many the server is working on."""
        self._retry_at = 0.0
        self._latest: object = None
        """The newest report on its health, so that a slow one cannot overwrite it."""

    @asynccontextmanager
    async def use(self) -> AsyncIterator["Session"]:
        """A `ToolFailed` from here, or from the body, leaves with a cause that is fit to show."""
        if self._session is None or 0 < self._retry_at < time.monotonic():
            self._session, self._retry_at = asyncio.get_running_loop().create_future(), 0
            self._keeping = asyncio.create_task(self._keep(self._session))
        if isinstance(session := await asyncio.shield(self._session), str):
            raise ToolFailed(session)
        try:
            yield session
        except ToolFailed as error:
            raise ToolFailed(self.redact(str(error))[:MAX_CAUSE_CHARS]) from None

    def give_up(self, session: "Session", cause: str) -> None:
        """On a server that hangs, unless it may only be busy with another's call."""
        if not self.calls:
            session.close(cause)

    def redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def encode(self, value: object) -> bytes:
        """As JSON, without the key, which a server may well echo."""
        text = json.encode(value)
        if self._key and len(self._key) >= MIN_SECRET_CHARS:
            return text.replace(json.encode(self._key)[1:-1], b"[key]")
        return text

    def note_up(self) -> None:
        self._latest = None
        self._health.note(Report(self._name, self._domain, True, ""))

    async def note_down(self, cause: str) -> str:
        """Returns the cause for agents. What the server wrote to stderr is for operators."""
        cause = self.redact(cause)[:MAX_CAUSE_CHARS]
        self._latest = latest = object()
        ending, tail = await self._story() if self._server.command else ("", "")
        cause = ending or cause
        if self._latest is latest:
            whole = f"{cause}; its stderr ends: {tail}" if tail else cause
            self._health.note(Report(self._name, self._domain, False, whole))
        return cause

    async def _keep(self, outcome: "asyncio.Future[Session | str]") -> None:
        await load("hkos_fastpath.tools.mcp.session")
        from hkos_fastpath.tools.mcp import transports
        from hkos_fastpath.tools.mcp.session import Session

        if url := self._server.url:
            session = Session(transports.http(url, self._key), self._on_change)
        else:
            session = Session(transports.stdio(self._spawner, self._note("mcp")), self._on_change)
        start_s = max(self._server.timeout_s, MIN_START_S)
        try:
            async with asyncio.timeout(start_s):
                await session.opened()
        except (ToolFailed, TimeoutError) as error:
            session.close(cause := str(error) or f"it did not answer within {start_s:g} s")
            outcome.set_result(await self.note_down(cause))
            self._retry_at = time.monotonic() + RETRY_S
            return
        self.note_up()
        outcome.set_result(session)
        cause = await session.life
        self._session = None
        await self.note_down(cause)

    async def _story(self) -> tuple[str, str]:
        with suppress(OSError, Invalid):
            async with asyncio.timeout(STORY_S), self._spawner.dial(self._note("story")) as call:
                return msgpack.decode(await call.receive(), type=tuple[str, str])
        return "", ""

    def _note(self, verb: str) -> bytes:
        return msgpack.encode(Open(self._domain, f"{verb} {self._name}"))
