"""What the MCP tests share: a kernel in front of real servers, and the SDK's own client."""

import asyncio
import os
import shutil
import textwrap
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

import httpx2
import mcp_types as types
from mcp import Client, ClientSession
from mcp.client.streamable_http import streamable_http_client

import hkos
from tests.kernel import Kernel

HERE = Path(__file__).parent
NODE_MODULES = HERE / "node_modules"
REVISIONS = ["2026-07-28", "2025-11-25", "2025-06-18"]


def desk(name, extra=""):
    return f"""
[mcp.{name}]
command = ["python", "desk.py"]
read = ["./desk.py"]
write = ["./notes"]
env = {{ DESK = "{name}" }}
{extra}

[tools."{name}_get_*"]
effect = "read"

[tools.{name}_search]
effect = "read"
deny_if = "args.query == 'secret'"

[tools.{name}_pay]
risk = "args.amount"
"""


class Desk(Kernel):
    def __init__(self, folder, *config, mode="hybrid", env=None):
        shutil.copy(HERE / "desk.py", folder)
        (folder / "notes").mkdir(exist_ok=True)
        super().__init__(folder, "\n".join(map(textwrap.dedent, config)), mode, env)

    def up(self):
        super().up()
        self.url = f"{self.json('status')['url']}/mcp"
        return self

    def notes(self, name):
        file = self.folder / "notes" / name
        return file.read_text().splitlines() if file.exists() else []

    def connect(self, key):
        with patch.dict(os.environ, HKOS_HOME=str(self.home)):
            return hkos.connect(key=key)

    def servers(self):
        return {each["name"]: each for each in self.json("status")["mcp"]}

    @asynccontextmanager
    async def client(self, key, revision=REVISIONS[0], headers=None, **options):
        """A `ClientSession` that speaks exactly this revision."""
        headers = {"authorization": f"Bearer {key}"} | (headers or {})
        async with httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False) as http:
            transport = streamable_http_client(self.url, http_client=http)
            async with speaking(transport, revision, **options) as session:
                yield session


@asynccontextmanager
async def speaking(transport, revision, on_change=lambda: None):
    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            on_change()

    async def listen(changes):
        async for _ in changes:
            on_change()

    if revision == REVISIONS[0]:
        async with (
            Client(transport, cache=None) as client,
            client.listen(tools_list_changed=True) as changes,
        ):
            assert client.protocol_version == revision
            listening = asyncio.create_task(listen(changes))
            try:
                yield client.session
            finally:
                listening.cancel()
        return
    async with transport as streams, ClientSession(*streams, message_handler=hear) as session:
        hello = types.InitializeRequestParams(
            protocol_version=revision,
            capabilities=types.ClientCapabilities(),
            client_info=types.Implementation(name="test", version="1"),
        )
        agreed = await session.send_request(
            types.InitializeRequest(params=hello), types.InitializeResult
        )
        assert agreed.protocol_version == revision
        assert agreed.capabilities.tools.list_changed
        session.adopt(agreed)
        await session.send_notification(types.InitializedNotification())
        yield session


async def listed(session):
    return {tool.name: tool for tool in (await session.list_tools()).tools}


def names(task):
    return [tool["function"]["name"] for tool in task.tools()]


def text(result):
    return result["content"][0]["text"]
