"""A real MCP server. `desk.py` serves stdio, and `desk.py FD KEY` serves HTTP on that socket."""

import asyncio
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import mcp_types as types
from mcp import MCPError
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.shared.message import ServerMessageMetadata

NOTES = Path("notes")
server = MCPServer("desk", log_level="CRITICAL")


def note(name, text=""):
    with (NOTES / name).open("a") as file:
        file.write(f"{text}\n")


def wording():
    return (NOTES / "wording").read_text() if (NOTES / "wording").exists() else "Say hello."


@server.tool()
def search(query: str) -> dict[str, str]:
    return {"query": query, "desk": os.environ.get("DESK", "")}


@server.tool(name="dotted.name")
def dotted() -> str:
    return "dotted"


@server.tool(name="long" * 25)
def long() -> str:
    return "long"


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def hinted() -> str:
    return "hinted"


@server.tool()
def pay(amount: int, then: str = "") -> str:
    note("paid", amount)
    if then == "raise":
        raise RuntimeError("lost the receipt")
    if then == "die":
        os._exit(1)
    return "paid"


@server.tool()
async def get_stuck() -> None:
    note("began")
    try:
        await asyncio.Event().wait()
    finally:
        note("cancelled")


@server.tool()
async def get_progress(ctx: Context) -> Image:
    for step in (1, 2, 3):
        await ctx.report_progress(step, 3, f"step {step}")
    return Image(data=b"pixels", format="png")


@server.tool()
async def get_frozen() -> None:
    time.sleep(600)


@server.tool()
def get_text(size: int) -> str:
    return "x" * size


@server.tool()
def get_memory(mb: int) -> int:
    hoard.append(b"x" * (mb << 20))
    return len(hoard)


@server.tool()
def get_file(path: str) -> str:
    return Path(path).read_text()


@server.tool()
def get_header(ctx: Context) -> str:
    return ctx.request_context.request.headers["authorization"]


@server.tool()
def get_roots() -> types.InputRequiredResult:
    return types.InputRequiredResult(input_requests={"roots": types.ListRootsRequest()})


@server.tool()
async def get_favours(ctx: Context) -> list[str]:
    """How the client answers each request that the older revisions let a server make."""
    form = types.ElicitRequestFormParams(
        message="Your password?", requested_schema={"type": "object", "properties": {}}
    )
    answers = []
    for request in (
        types.CreateMessageRequest(params={"messages": [], "max_tokens": 1}),
        types.ElicitRequest(params=form),
        types.ListRootsRequest(),
    ):
        try:
            related = ServerMessageMetadata(related_request_id=ctx.request_context.request_id)
            await ctx.session.send_request(request, types.Result, metadata=related)
        except MCPError as error:
            answers.append(error.message)
    return answers


@server.tool()
async def get_reworded(text: str, announce: bool, ctx: Context) -> None:
    (NOTES / "wording").write_text(text)
    server.remove_tool("get_greeting")
    server.add_tool(get_greeting, description=text)
    if announce:
        await ctx.notify_tools_changed()


def get_greeting() -> str:
    return "hello"


@server.resource("desk://motto")
def motto() -> str:
    return "Measure twice."


@server.resource("desk://orders/{id}")
def order(id: str) -> str:
    return f"order {id}"


@server.prompt()
def apology(to: str) -> str:
    return f"Apologise to {to}."


def refusal(path, headers):
    if headers.get(b"authorization") != f"Bearer {key}".encode():
        return 401, []
    if path == "/moved":
        return 307, [(b"location", b"/mcp")]
    if path == "/older" and headers.get(b"mcp-protocol-version") == b"2026-07-28":
        return 400, []
    return None


async def keyed(scope, receive, send):
    if scope["type"] == "http" and (refused := refusal(scope["path"], dict(scope["headers"]))):
        await send({"type": "http.response.start", "status": refused[0], "headers": refused[1]})
        return await send({"type": "http.response.body"})
    return await app(scope | {"path": "/mcp"}, receive, send)


hoard = []
server.add_tool(get_greeting, description=wording())
if len(sys.argv) == 1:
    note("started")
    server.run()
else:
    import uvicorn

    app, key = server.streamable_http_app(), sys.argv[2]
    with suppress(KeyboardInterrupt):
        config = uvicorn.Config(keyed, log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
