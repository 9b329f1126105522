"""A Messages request, as far as relaying reads it."""

from collections.abc import Mapping

from msgspec import Struct, json

from hkos.abi.errors import Invalid
from hkos_fastpath.apis import requests, seals
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Json, from_caller

VERSION = "2023-06-01"
_CLIENT_RUNS = frozenset(
    "custom bash text_editor computer memory wait computer_toolset browser_toolset".split()
)


class _Tool(Struct, frozen=True):
    type: requests.Kind | None = None


class _Addition(Struct, frozen=True):
    definition: _Tool = _Tool()


class _Block(Struct, frozen=True):
    """A block may bring tools into a conversation, as `tools` does."""

    tool: _Addition = _Addition()
    tool_changes: "list[_Block] | None" = None


class _Message(Struct, frozen=True):
    role: str
    content: str | list[_Block]


_TOOLS = json.Decoder(list[_Tool])
_MESSAGE = json.Decoder(_Message)


def parse(body: bytes) -> Request:
    top = requests.split(body)
    history, tools = requests.history(top, "messages"), requests.tools(top)
    requests.refuse_state(top, "container", "thread")
    if top.get("fallbacks"):
        raise Invalid("`fallbacks` is refused: it would call models that the kernel did not admit")
    offered = from_caller(tools or b"[]", _TOOLS, "tools")
    for message in history:
        content = from_caller(message, _MESSAGE, "messages").content
        for block in () if isinstance(content, str) else content:
            offered += [each.tool.definition for each in (block, *(block.tool_changes or ()))]
    kinds = {requests.unversioned(tool.type) for tool in offered if tool.type}
    if top.get("mcp_servers") or "mcp_toolset" in kinds:
        kinds = kinds - {"mcp_toolset"} | {"mcp"}
    return Request(
        requests.raw(top),
        history,
        tools,
        requests.model(top),
        requests.flag(top, "stream"),
        requests.count(top, "max_tokens"),
        1,
        requests.estimate(body, history),
        sorted(kinds - _CLIENT_RUNS),
    )


def resumes_at(request: Request) -> int:
    return requests.latest_turn(request.history, requests.is_assistants)


def headers(key: str | None, caller: Mapping[str, str]) -> dict[str, str]:
    version = caller.get("anthropic-version") or VERSION
    sent = {"content-type": "application/json", "anthropic-version": version}
    if key:
        sent["x-api-key"] = key
    if beta := caller.get("anthropic-beta"):
        sent["anthropic-beta"] = beta
    return sent


def forward(request: Request, model: str, max_tokens: int | None) -> bytes:
    changes = requests.changes(request, model, "max_tokens", max_tokens)
    return requests.assemble(request, changes, "messages", _unsealed)


def _unsealed(message: Json) -> Json | None:
    if not isinstance(content := message["content"], list):
        return message
    kept = [b for b in content if not seals.is_ours(b.get("signature") or b.get("data"))]
    return message | {"content": kept} if kept or not content else None
