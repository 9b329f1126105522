"""One connection to a server, on the SDK's client, in plain JSON values.

The client is given no callback for sampling, elicitation or roots, so it declares none of them and
answers each such request with an error.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import mcp_types as types
from mcp import Client, MCPError
from mcp.client._transport import Transport
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import SessionNotFoundError
from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec import json
from pydantic import TypeAdapter, ValidationError

from hkos.abi.errors import ToolFailed
from hkos_fastpath.calls import Listing, Shelf
from hkos_fastpath.tools.mcp import transports

MAX_PAGES = 100
MAX_ENTRIES = 1000
RELISTEN_S = 5

T = TypeVar("T")
Json = dict[str, Any]

_JSON = TypeAdapter[Any](Json)
_CHANGES: dict[type, Shelf] = {
    types.ToolListChangedNotification: "tools",
    types.PromptListChangedNotification: "prompts",
    types.ResourceListChangedNotification: "resources",
    ToolsListChanged: "tools",
    PromptsListChanged: "prompts",
    ResourcesListChanged: "resources",
}

# These quote what servers send. What an operator needs of that is in `hkos status`.
for _name in ("client", "mcp.client", "mcp.shared"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class Session:
    """Every failure is a `ToolFailed` whose message is only the cause."""

    def __init__(self, transport: Transport, on_change: Callable[[Shelf], None]) -> None:
        self._on_change = on_change
        self._client = Client(
            transport,
            client_info=types.Implementation(name="hkos", version="1"),
            message_handler=self._hear,
            cache=None,
        )
        self._open = asyncio.get_running_loop().create_future()
        self._cause = "the kernel closed the connection"
        self.life = asyncio.create_task(self._live())
        """Ends with the connection, and says why."""

    async def opened(self) -> None:
        await asyncio.wait([self._open, self.life], return_when=asyncio.FIRST_COMPLETED)
        if self.life.done():
            raise ToolFailed(self._cause)

    def close(self, cause: str) -> None:
        if not (self.life.done() or self.life.cancelling()):
            self._cause = cause
            self.life.cancel()

    async def ask(self, method: str, params: Json, on_progress: ProgressFnT | None = None) -> Json:
        """Cancelling this tells the server to cancel."""
        request = types.Request[Json, str](method=method, params=params)
        result: Json = await self._guarded(
            lambda: self._client.session.send_request(request, _JSON, progress_callback=on_progress)
        )
        if result.get("resultType", "complete") != "complete":
            raise ToolFailed("it asked for sampling, elicitation or roots, which servers never get")
        return result

    async def list(self, listing: Listing) -> list[Json] | None:
        """None if the server has no such thing."""
        if self.life.done():
            raise ToolFailed(self._cause)
        shelf = "resources" if listing == "resourceTemplates" else listing
        if getattr(self._client.server_capabilities, shelf) is None:
            return None
        entries, cursor = [], None
        for _ in range(MAX_PAGES):
            page = await self._page(listing, cursor)
            entries += page[listing]
            if (
                len(entries) > MAX_ENTRIES
                or len(json.encode(entries)) > transports.MAX_MESSAGE_BYTES
            ):
                break
            if not (cursor := page.get("nextCursor")):
                return entries
        raise ToolFailed(f"its list of {listing} is past the limit of {MAX_ENTRIES}, or of 8 MiB")

    async def _page(self, listing: Listing, cursor: str | None) -> Json:
        async def fetch() -> types.Result:
            client = self._client
            pages: dict[Listing, Callable[..., Awaitable[types.Result]]] = {
                "tools": client.list_tools,
                "prompts": client.list_prompts,
                "resources": client.list_resources,
                "resourceTemplates": client.list_resource_templates,
            }
            return await pages[listing](cursor=cursor)

        page = await self._guarded(fetch)
        return page.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def _guarded(self, request: Callable[[], Awaitable[T]]) -> T:
        try:
            return await request()
        except SessionNotFoundError:
            self.close("it has forgotten its session")
        except MCPError as error:
            if error.code != types.CONNECTION_CLOSED:
                raise ToolFailed(error.message) from None
            # If the whole connection is going, it knows the better reason.
            if not (await asyncio.wait([self.life], timeout=0.5))[0]:
                raise ToolFailed(error.message) from None
        except ValidationError:
            raise ToolFailed("its answer does not follow the protocol") from None
        except RuntimeError:  # The SDK's word for a client that has closed.
            pass
        raise ToolFailed(self._cause)

    async def _live(self) -> str:
        try:
            async with self._client:
                self._open.set_result(None)
                if self._client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    await self._listen()
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            pass
        except Exception as error:  # noqa: BLE001 - whatever a server causes must stay its own
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self._cause = str(error) or type(error).__name__
        return self._cause

    async def _listen(self) -> None:
        """The stateless revision tells of changes only on request. A server may decline."""
        with suppress(MCPError):
            while True:
                with suppress(SubscriptionLost):
                    async with self._client.listen(
                        tools_list_changed=True,
                        prompts_list_changed=True,
                        resources_list_changed=True,
                    ) as changes:
                        async for change in changes:
                            await self._hear(change)
                await asyncio.sleep(RELISTEN_S)

    async def _hear(self, message: object) -> None:
        if shelf := _CHANGES.get(type(message)):
            self._on_change(shelf)
