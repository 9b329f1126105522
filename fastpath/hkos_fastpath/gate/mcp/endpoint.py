"""One key's MCP server: the SDK's, with its sessions, for as long as the key uses it."""

import asyncio
import logging
import time
from collections.abc import Callable, MutableMapping
from typing import Any

import mcp_types as types
from mcp.server.lowlevel.server import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from hkos.abi.arguments import MAX_ARGS_BYTES
from hkos_fastpath.gate.gate import Gate
from hkos_fastpath.gate.http.callers import Caller
from hkos_fastpath.gate.http.exchange import Exchange
from hkos_fastpath.gate.mcp.changes import Changes
from hkos_fastpath.gate.mcp.methods import VISITOR, Methods, Visitor
from hkos_policies.schema import Config

MAX_BODY_BYTES = MAX_ARGS_BYTES + (64 << 10)
MAX_SESSIONS = 256
IDLE_S = 1800
TICK_S = 0.5

logging.getLogger("mcp.server").setLevel(logging.ERROR)  # A client's mistake is told to it alone.


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        """The SDK's sessions have no other way to declare that lists may change."""
        return super().create_initialization_options(NotificationOptions(True, True, True))


class Endpoint:
    def __init__(self, gate: Gate, config: Config, on_end: Callable[[], object]) -> None:
        self._gate, self._changes = gate, Changes(gate, MAX_SESSIONS)
        methods = Methods(gate, config, self._changes.follow)
        server = _Server(
            "hkos",
            version="1",
            get_tool_input_schema=lambda _: None,  # or the SDK lists all tools for each call
            on_list_tools=methods.list_tools,
            on_call_tool=methods.call_tool,
            on_list_resources=methods.list_resources,
            on_list_resource_templates=methods.list_templates,
            on_read_resource=methods.read_resource,
            on_list_prompts=methods.list_prompts,
            on_get_prompt=methods.get_prompt,
            on_subscriptions_listen=self._changes.listen,
        )
        server.middleware.clear()  # its tracing
        server.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._changes.tell_session
        )
        self._sessions = StreamableHTTPSessionManager(
            server,
            session_idle_timeout=IDLE_S,
            max_request_body_size=MAX_BODY_BYTES,
            max_sessions=MAX_SESSIONS,
        )
        self._requests: set[asyncio.Task[None]] = set()
        self._used_at = time.monotonic()
        self._running = asyncio.Event()
        self._life = asyncio.create_task(self._live(on_end))

    async def serve(self, caller: Caller, task_name: str, exchange: Exchange) -> None:
        async def send(message: MutableMapping[str, Any]) -> None:
            exchange.begun = True
            await exchange.send(dict(message))

        if standing := caller.standing:
            self._changes.follow(standing)
        await self._running.wait()
        scope = exchange.scope | {VISITOR: Visitor(caller, task_name)}
        request = asyncio.create_task(self._sessions.handle_request(scope, exchange.receive, send))
        self._requests.add(request)
        request.add_done_callback(self._on_answered)
        # The SDK has work left after it answers, and sees for itself when a client has gone.
        await asyncio.shield(request)

    def _on_answered(self, request: asyncio.Task[None]) -> None:
        self._requests.remove(request)
        self._used_at = time.monotonic()

    async def _live(self, on_end: Callable[[], object]) -> None:
        async with self._sessions.run():
            self._gate.tooling.watchers.add(self._changes.hear)
            self._running.set()
            try:
                while self._requests or time.monotonic() - self._used_at < IDLE_S:
                    await asyncio.sleep(TICK_S)
                    await self._changes.publish()
            finally:
                self._gate.tooling.watchers.remove(self._changes.hear)
                on_end()
