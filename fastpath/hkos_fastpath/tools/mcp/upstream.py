"""One server, as one domain sees it. Nothing that it sends is trusted.

A tool is served only while the core has its definition pinned. A server need not announce a change,
so its tools are listed again for every listing and every effect, and for a read if that is stale.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import json, msgpack

from hkos.abi import arguments, core
from hkos.abi.errors import Denied, Invalid, KernelError, ToolFailed
from hkos.abi.tools import Failed, Returned
from hkos.home import Home
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.calls import Listing, Shelf
from hkos_fastpath.tools.mcp import bell, names
from hkos_fastpath.tools.mcp.link import Link
from hkos_policies.schema import Config

if TYPE_CHECKING:
    from hkos_fastpath.tools.mcp.session import Session

FRESH_S = 1
WATCH_S = 0.5
"""How often changes are passed on, and an acceptance is looked for."""

Json = dict[str, Any]

_DEFINING = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")
_RESULT = ("content", "structuredContent", "contents", "description", "messages")


class _Tool(NamedTuple):
    definition: Json
    pinned: bool


class Upstream:
    def __init__(
        self,
        router: Router,
        config: Config,
        home: Home,
        domain: str,
        name: str,
        link: Callable[[Callable[[Shelf], None]], Link],
    ) -> None:
        self._call, self._config, self._domain, self._name = router.call, config, domain, name
        self._link, self._timeout_s = link(self._on_change), config.mcp[name].timeout_s
        self._tools: dict[str, _Tool] = {}
        self._listed: tuple[Session | None, float] = None, 0
        self._changed_at = 0.0
        self._home, self._rung = home, bell.last_rung(home)
        self._pinning = asyncio.Lock()
        self._listings: dict[Listing, tuple[asyncio.Task[list[Json] | None], float]] = {}
        self._missed: set[Listing] = set()
        """Listings that someone went without, and should hear of once they can be had."""
        self._changed: set[Shelf] = set()
        self._watching: asyncio.Task[None] | None = None

    async def offers(self, listing: Listing, patience_s: float) -> list[Json] | None:
        """None if it has no such list, or none in time. One that hangs is waited for only once."""
        work, began = self._listings.get(listing, (None, 0))
        if work is None or work.done():
            work, began = asyncio.create_task(self._list(listing)), time.monotonic()
            self._listings[listing] = work, began
        if listing in self._missed:
            patience_s = min(patience_s, FRESH_S)
        await asyncio.wait([work], timeout=max(0, began + patience_s - time.monotonic()))
        if work.done():
            return work.result()
        self._missed.add(listing)
        await self._link.note_down(f"it has not listed its {listing} in time")
        return work.result() if work.done() else None

    async def says_read_only(self, tool: str) -> bool:
        async with self._ready(tool, FRESH_S) as (_, definition):
            return definition.get("annotations", {}).get("readOnlyHint") is True

    @asynccontextmanager
    async def open(self, call: calls.Invoke) -> AsyncIterator["Waiting"]:
        """Raises, having sent the server nothing of the call, if the tool cannot be called."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            text = message and self._link.redact(message)[:2000]
            with suppress(KernelError):
                await self._call(calls.Advanced(call.call, progress, total, text))

        effect = isinstance(call, calls.Commit)
        if not effect and (method := names.read_by(self._config, call.tool)):
            async with self._connected(call.tool) as session:
                yield Waiting(self._link, lambda args: session.ask(method, _reading(args)))
            return
        async with self._ready(call.tool, 0 if effect else FRESH_S) as (session, definition):
            name = definition["name"]
            yield Waiting(
                self._link,
                lambda args: session.ask(
                    "tools/call", {"name": name, "arguments": args}, on_progress
                ),
            )

    @asynccontextmanager
    async def _connected(self, tool: str) -> AsyncIterator["Session"]:
        try:
            async with self._link.use() as session:
                yield session
        except ToolFailed as error:
            raise ToolFailed(
                f'{tool} could not start: MCP server "{self._name}": {error}; see hkos status'
            ) from None

    @asynccontextmanager
    async def _ready(self, tool: str, fresh_s: float) -> AsyncIterator[tuple["Session", Json]]:
        async with self._connected(tool) as session:
            by, at = self._listed
            known = self._tools.get(tool)
            fresh = by is session and at > max(self._changed_at, time.monotonic() - fresh_s)
            if not (fresh and known and known.pinned):
                await self._relist(session)
            if (known := self._tools.get(tool)) is None:
                raise Invalid(f'MCP server "{self._name}" has no tool "{tool}"; see task.tools()')
            if not known.pinned:
                raise Denied(f"{tool} is suspended, since its definition changed; see hkos tools")
            yield session, known.definition

    async def _list(self, listing: Listing) -> list[Json] | None:
        entries: list[Json] | None
        try:
            async with self._link.use() as session:
                if listing == "tools":
                    await self._relist(session)
                    entries = [
                        t.definition | {"name": n} for n, t in self._tools.items() if t.pinned
                    ]
                else:
                    entries = await self._fetch(session, listing)
        except KernelError:  # `hkos status` has the cause.
            self._missed.add(listing)
            return None
        if listing in self._missed:
            self._missed.remove(listing)
            self._link.note_up()
            self._announce("resources" if listing == "resourceTemplates" else listing)
        return entries

    async def _fetch(self, session: "Session", listing: Listing) -> list[Json] | None:
        try:
            async with asyncio.timeout(self._timeout_s):
                entries = await session.list(listing)
        except (TimeoutError, ToolFailed) as error:
            cause = str(error) or f"it did not list its {listing} within {self._timeout_s:g} s"
            if isinstance(error, TimeoutError):
                self._link.give_up(session, cause)
            if listing == "tools":  # Many a sound server refuses one of the other lists.
                await self._link.note_down(cause)
            raise ToolFailed(cause) from None
        self._link.note_up()
        return entries and list(filter(_portable, json.decode(self._link.encode(entries))))

    async def _relist(self, session: "Session") -> None:
        asked = time.monotonic()
        async with self._pinning:
            if self._listed[0] is session and self._listed[1] >= asked:
                return  # A listing that began after this was asked for has just ended.
            began = time.monotonic()
            await self._pin(
                {
                    names.public(self._config, self._name, entry["name"]): {
                        field: entry[field] for field in _DEFINING if field in entry
                    }
                    for entry in await self._fetch(session, "tools") or ()
                }
            )
            self._listed = session, began

    async def _pin(self, definitions: dict[str, Json]) -> None:
        async def judge(name: str, definition: Json) -> _Tool:
            text = json.encode(definition, order="sorted")
            known = self._tools.get(name)
            same = known and known.pinned and json.encode(known.definition, order="sorted") == text
            return _Tool(definition, bool(same) or await self._call(core.Pin(name, text)))

        judged = await asyncio.gather(*(judge(*each) for each in definitions.items()))
        before, self._tools = self._tools, dict(zip(definitions, judged, strict=True))
        if self._listed[0] and before != self._tools:
            self._announce("tools")
        self._watch()

    def _on_change(self, shelf: Shelf) -> None:
        if shelf == "tools":
            self._changed_at = time.monotonic()
        self._announce(shelf)

    def _announce(self, shelf: Shelf) -> None:
        self._changed.add(shelf)
        self._watch()

    def _watch(self) -> None:
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._pass_on())

    async def _pass_on(self) -> None:
        while self._changed or not all(tool.pinned for tool in self._tools.values()):
            with suppress(KernelError):
                while self._changed:
                    await self._call(calls.Changed(self._domain, self._name, self._changed.pop()))
                if (rung := bell.last_rung(self._home)) != self._rung:
                    async with self._pinning:
                        await self._pin({name: t.definition for name, t in self._tools.items()})
                    self._rung = rung
            await asyncio.sleep(WATCH_S)


class Waiting:
    """A call that lacks only its arguments."""

    def __init__(self, link: Link, send: Callable[[Json], Awaitable[Json]]) -> None:
        self._link, self._send = link, send

    async def run(self, args: bytes, timeout_s: float) -> Returned | Failed:
        self._link.calls += 1
        try:
            async with asyncio.timeout(timeout_s):
                result = await self._send(json.decode(args))
        except TimeoutError:
            return Failed(f"it ran past its time limit of {timeout_s:g} s, and was told to cancel")
        except ToolFailed as error:
            return Failed(self._link.redact(str(error)))
        finally:
            self._link.calls -= 1
        if result.get("isError"):
            said = (part.get("text", "") for part in result["content"] if part["type"] == "text")
            return Failed(self._link.redact("\n".join(said)) or "it reported an error")
        kept = {field: result[field] for field in _RESULT if field in result}
        return Returned(self._link.encode(kept))


def _reading(args: Json) -> Json:
    """Only these reach the server: any other field would speak in the kernel's name."""
    return {field: args[field] for field in ("uri", "name", "arguments") if field in args}


def _portable(entry: Json) -> bool:
    """Whether the kernel can carry it. One that it cannot must not cost the others their place."""
    try:
        arguments.check_depth(entry)
        msgpack.encode(entry)
    except (Invalid, OverflowError):
        return False
    return True
