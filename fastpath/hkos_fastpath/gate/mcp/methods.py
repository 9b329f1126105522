"""MCP's requests, each as a syscall. Nothing is judged here."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import mcp_types as types
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.shared.uri_template import UriTemplate
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec import ValidationError, convert, json

from hkos.abi import syscalls
from hkos.abi.errors import Invalid, KernelError
from hkos.abi.tasks import AT_MCP, UNTRUSTED
from hkos_fastpath.calls import Advanced, Listing
from hkos_fastpath.gate.calling import Visit
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.gate import Gate, Work
from hkos_fastpath.gate.http.callers import Caller
from hkos_fastpath.gate.tooling import Json
from hkos_fastpath.tools.mcp import names
from hkos_policies.policy import server_of
from hkos_policies.schema import Config

R = TypeVar("R")
Context = ServerRequestContext[Any, Any]

VISITOR = "hkos.visitor"
IDEMPOTENCY_KEY = "hkos/key"
REPEATED = "[HKOS: this joined an identical earlier call. It ran once, and this is its result.]"
PATIENCE_S = 4
"""How long a listing waits for a server. Some clients wait only 5 s, and all hear if it is late."""
MAX_UNSENT_REPORTS = 64


class Visitor(NamedTuple):
    caller: Caller
    task_name: str


class Methods:
    def __init__(self, gate: Gate, config: Config, on_task: Callable[[str], None]) -> None:
        self._gate, self._config, self._on_task = gate, config, on_task

    async def list_tools(self, context: Context, _: object) -> types.ListToolsResult:
        tools = await self._list(context, lambda e: self._gate.tooling.definitions(e, PATIENCE_S))
        for tool in tools:
            tool["inputSchema"] = tool["inputSchema"] | {"type": "object"}
            if _older(context) and tool.get("outputSchema", {}).get("type") != "object":
                tool.pop("outputSchema", None)
        sayable = [tool for tool in tools if _sayable(tool, context.protocol_version)]
        return types.ListToolsResult.model_validate({"tools": sayable})

    async def call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        key = dict(context.meta or {}).get(IDEMPOTENCY_KEY)
        try:
            text, repeated = await self._invoke(context, params.name, params.arguments or {}, key)
        except KernelError as refusal:
            return types.CallToolResult(
                content=[types.TextContent(text=str(refusal))], is_error=True
            )
        result = self._result(context, params.name, text)
        if repeated:
            result.content.append(types.TextContent(text=REPEATED))
            result.meta = (result.meta or {}) | {"hkos/repeated": True}
        return result

    def _result(self, context: Context, tool: str, text: bytes) -> types.CallToolResult:
        value = json.decode(text)
        if not server_of(self._config, tool) or names.read_by(self._config, tool):
            return types.CallToolResult(
                content=[types.TextContent(text=value if type(value) is str else text.decode())],
                structured_content=value if type(value) is dict else None,
            )
        if _older(context) and type(value.get("structuredContent")) is not dict:
            value.pop("structuredContent", None)
        return types.CallToolResult.model_validate(value)

    async def list_resources(self, context: Context, _: object) -> types.ListResourcesResult:
        found = await self._browse(context, "resources")
        return types.ListResourcesResult.model_validate({"resources": _all(found)})

    async def list_templates(
        self, context: Context, _: object
    ) -> types.ListResourceTemplatesResult:
        found = await self._browse(context, "resourceTemplates")
        return types.ListResourceTemplatesResult.model_validate({"resourceTemplates": _all(found)})

    async def read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        """URIs are left as they are, since results link to them. So the server must be found."""
        uri, listed = params.uri, await self._browse(context, "resources")
        servers = [s for s, found in listed.items() if any(each["uri"] == uri for each in found)]
        if not servers:
            templates = await self._browse(context, "resourceTemplates")
            servers = [s for s, found in templates.items() if any(_fits(t, uri) for t in found)]
        if len(servers) > 1:
            raise MCPError(
                types.INVALID_PARAMS,
                f"{' and '.join(servers)} each offer this resource;"
                f" call the tool {servers[0]}_resources with its uri to choose",
            )
        if not servers and len(listed) != 1:
            raise MCPError(types.INVALID_PARAMS, "no server that you may use offers this resource")
        result = await self._read(context, f"{(servers or list(listed))[0]}_resources", uri=uri)
        return types.ReadResourceResult.model_validate(result)

    async def list_prompts(self, context: Context, _: object) -> types.ListPromptsResult:
        prompts = [
            prompt | {"name": names.public(self._config, server, prompt["name"])}
            for server, found in (await self._browse(context, "prompts")).items()
            for prompt in found
        ]
        return types.ListPromptsResult.model_validate({"prompts": prompts})

    async def get_prompt(
        self, context: Context, params: types.GetPromptRequestParams
    ) -> types.GetPromptResult:
        if (server := server_of(self._config, params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, "there is no such prompt; see prompts/list")
        listed = (each["name"] for each in (await self._browse(context, "prompts")).get(server, ()))
        name = next(
            (own for own in listed if names.public(self._config, server, own) == params.name),
            params.name.removeprefix(f"{server}_"),
        )
        arguments = params.arguments or {}
        result = await self._read(context, f"{server}_prompts", name=name, arguments=arguments)
        return types.GetPromptResult.model_validate(result)

    async def _browse(self, context: Context, listing: Listing) -> dict[str, list[Json]]:
        return await self._list(
            context, lambda e: self._gate.tooling.browse(e, listing, PATIENCE_S)
        )

    async def _list(self, context: Context, work: Callable[[Entered], Awaitable[R]]) -> R:
        try:
            return await self._enter(context, "tool_list", None, lambda entered, _: work(entered))
        except KernelError as refusal:
            raise MCPError(types.INVALID_REQUEST, str(refusal)) from None

    async def _read(self, context: Context, tool: str, **args: object) -> Any:
        try:
            return json.decode((await self._invoke(context, tool, args, None))[0])
        except KernelError as refusal:
            raise MCPError(types.INVALID_PARAMS, str(refusal)) from None

    async def _invoke(
        self, context: Context, tool: str, args: Json, key: object
    ) -> tuple[bytes, bool]:
        try:
            fields = {"tool": tool, "args": json.encode(args), "key": key}
            call = convert(fields, syscalls.ToolInvoke)
        except ValidationError as error:
            raise Invalid(f"this call is malformed: {error}") from None
        tooling, reports = self._gate.tooling, asyncio.Queue[Advanced | None]()

        def queue(report: Advanced) -> None:
            if reports.qsize() < MAX_UNSENT_REPORTS:
                reports.put_nowait(report)

        async def relay(entered: Entered) -> None:
            while report := await reports.get():
                with suppress(KernelError):
                    if report.message:
                        await self._gate.lifecycle.taint(entered, [UNTRUSTED])
                    await context.session.report_progress(report.done, report.total, report.message)

        async def work(entered: Entered, call: syscalls.ToolInvoke) -> tuple[bytes, bool]:
            tooling.followers[entered.id] = queue
            relaying = asyncio.create_task(relay(entered))
            try:
                result = await self._gate.calling.invoke(entered, call, _visit(context))
                reports.put_nowait(None)
                await relaying
                return result
            finally:
                del tooling.followers[entered.id]
                relaying.cancel()

        return await self._enter(context, "tool_invoke", call, work)

    async def _enter(self, context: Context, syscall: str, call: object, work: Work[R]) -> R:
        assert context.request is not None
        caller, task_name = context.request.scope[VISITOR]

        async def enter() -> R:
            task = await caller.named(task_name)
            self._on_task(task)
            caller.touch(task, 1)
            try:
                return await self._gate.enter(caller.session, task, syscall, call, work)
            finally:
                caller.touch(task, -1)

        # The SDK cancels again at every await, which would cut short the kernel's own clearing up.
        entering = asyncio.create_task(enter())
        try:
            return await asyncio.shield(entering)
        finally:
            entering.cancel()


def _visit(context: Context) -> Visit:
    assert context.request is not None
    scope = context.request.scope
    name, transport = scope[VISITOR].task_name, scope["state"]["connection"].transport
    return Visit(name, name == AT_MCP, lambda: not transport.is_closing())


def _older(context: Context) -> bool:
    """Whether this revision allows only an object as a structured result."""
    return context.protocol_version not in MODERN_PROTOCOL_VERSIONS


def _sayable(tool: Json, revision: str) -> bool:
    """One schema that this revision cannot express would make the SDK refuse the whole list."""
    alone = {"tools": [tool], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    try:
        validate_server_result("tools/list", max(revision, "2025-11-25"), alone)
    except ValueError:
        return False
    return True


def _all(by_server: dict[str, list[Json]]) -> list[Json]:
    return [entry for entries in by_server.values() for entry in entries]


def _fits(template: Json, uri: str) -> bool:
    try:
        return UriTemplate.parse(template["uriTemplate"]).match(uri) is not None
    except ValueError:
        return False
