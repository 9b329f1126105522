"""`hkos mcp`: carries MCP between standard input and output and the kernel's /mcp."""

import logging
import os
from argparse import Namespace

import anyio
import httpx2
import mcp_types as types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.stdio import stdio_server
from mcp.shared import inbound
from mcp.shared.message import ClientMessageMetadata, SessionMessage

from hkos.abi.errors import Denied, Unavailable
from hkos.cli.output import complain
from hkos.home import Home
from hkos.operator import not_running
from hkos.supervisor import status
from hkos_policies.problems import ConfigError


def bridge(options: Namespace) -> None:
    key = os.environ.get("HKOS_KEY", "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError("$HKOS_KEY holds no key; make one with hkos key create AGENT")
    if not (url := options.url):
        if not (running := status.read(home := Home.find())):
            raise not_running(home)
        url = running.url
    logging.disable()
    anyio.run(_carry, f"{url.rstrip('/').removesuffix('/mcp')}/mcp", key)


async def _carry(url: str, key: str) -> None:
    async def check(response: httpx2.Response) -> None:
        # No later message could fare better, and a client restarts a server that has exited.
        # Leaving in good order would wait for the thread that reads standard input.
        if response.status_code == 401:
            os._exit(complain(Denied("the kernel refused $HKOS_KEY; see hkos key list"), 1))
        if response.status_code == 404 and "mcp-session-id" in response.request.headers:
            os._exit(complain(Unavailable("the kernel has ended this session; connect again"), 1))

    http = httpx2.AsyncClient(
        headers={"authorization": f"Bearer {key}"},
        timeout=None,
        limits=httpx2.Limits(max_connections=None),
        trust_env=False,  # A proxy has no business with the key.
        event_hooks={"response": [check]},
    )
    kernel = streamable_http_client(
        url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
    )
    agreed = ""

    async def answer() -> None:
        nonlocal agreed
        async for each in answers:
            if isinstance(each, SessionMessage):
                if isinstance(each.message, types.JSONRPCResponse) and not agreed:
                    agreed = each.message.result.get("protocolVersion", "")
                await to_client.send(SessionMessage(each.message))

    async with (
        stdio_server() as (from_client, to_client),
        to_client,
        http,
        kernel as (answers, to_kernel),
        anyio.create_task_group() as pumps,
    ):
        pumps.start_soon(answer)
        async for each in from_client:
            if isinstance(each, SessionMessage):
                metadata = ClientMessageMetadata(headers=_headers(each.message, agreed))
                await to_kernel.send(SessionMessage(each.message, metadata))
        pumps.cancel_scope.cancel()


def _headers(message: types.JSONRPCMessage, agreed: str) -> dict[str, str]:
    """What HTTP says in headers, and standard input leaves to the message or to the handshake."""
    params = getattr(message, "params", None) or {}
    meta = params.get("_meta")
    stated = meta.get(types.PROTOCOL_VERSION_META_KEY) if isinstance(meta, dict) else None
    if not (isinstance(stated, str) and isinstance(message, types.JSONRPCRequest)):
        return {inbound.MCP_PROTOCOL_VERSION_HEADER: agreed} if agreed else {}
    headers = {
        inbound.MCP_PROTOCOL_VERSION_HEADER: stated,
        inbound.MCP_METHOD_HEADER: message.method,
        inbound.MCP_NAME_HEADER: params.get(inbound.NAME_BEARING_METHODS.get(message.method, "")),
    }
    return {n: inbound.encode_header_value(v) for n, v in headers.items() if isinstance(v, str)}
