"""The tools, resources and prompts that the conformance suite expects of a server."""

import mcp_types as types
from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.server.mcpserver.prompts.base import UserMessage

server = MCPServer("specimens", log_level="CRITICAL")
IMAGE = Image(data=b"\x89PNG\r\n\x1a\n", format="png").to_image_content()


def embedded(uri):
    contents = types.TextResourceContents(uri=uri, mime_type="text/plain", text="Embedded.")
    return types.EmbeddedResource(resource=contents)


def constant(name, *content):
    server.add_tool(lambda: types.CallToolResult(content=list(content)), name, description=name)


TEXT = types.TextContent(text="Some text.")
constant("simple_text", TEXT)
constant("image_content", IMAGE)
constant("audio_content", Audio(data=b"RIFF", format="wav").to_audio_content())
constant("embedded_resource", embedded("test://embedded-resource"))
constant("multiple_content_types", TEXT, IMAGE, embedded("test://mixed-content-resource"))
constant("reconnection", TEXT)
constant("schema_2020_12_tool", TEXT)
server._tool_manager.get_tool("schema_2020_12_tool").parameters = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "additionalProperties": False,
}


@server.tool(description="Fails.")
def error_handling() -> str:
    raise RuntimeError


@server.tool(description="Reports progress.")
async def tool_with_progress(ctx: Context) -> str:
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
    return "Done."


@server.resource("test://static-text", description="Text.")
def static_text() -> str:
    return "Some text."


@server.resource("test://static-binary", description="Bytes.", mime_type="image/png")
def static_binary() -> bytes:
    return b"\x89PNG"


@server.resource("test://template/{id}/data", description="By id.")
def by_id(id: str) -> str:
    return f"Data for {id}."


@server.prompt(description="Plain.")
def simple_prompt() -> str:
    return "A prompt."


@server.prompt(description="With arguments.")
def prompt_with_arguments(arg1: str, arg2: str) -> str:
    return f"A prompt with {arg1} and {arg2}."


@server.prompt(description="With a resource.")
def prompt_with_embedded_resource(resourceUri: str) -> list[UserMessage]:
    return [UserMessage(embedded(resourceUri))]


@server.prompt(description="With an image.")
def prompt_with_image() -> list[UserMessage]:
    return [UserMessage(IMAGE), UserMessage("Describe it.")]


server.run()
