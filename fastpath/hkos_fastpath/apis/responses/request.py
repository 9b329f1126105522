"""A Responses request, as far as relaying reads it."""

from collections.abc import Iterable, Iterator

from msgspec import Raw, Struct, json

from hkos.abi.errors import Invalid
from hkos_fastpath.apis import requests, seals
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Json, from_caller, present

_CLIENT_RUNS = frozenset(
    "function custom namespace local_shell shell apply_patch computer computer_use".split()
)


class ResponsesRequest(Request):
    previous_response_id: str | None = None
    """To be echoed. It is in `fields` too, until the kernel has put its history in place."""
    words: str | None = None
    """The input, if it came as a string."""


class _Environment(Struct, frozen=True):
    type: str = "local"


class _Tool(Struct, frozen=True):
    type: requests.Kind = "function"
    execution: str | None = None
    environment: _Environment | str | None = None
    tools: "list[_Tool] | None" = None


class _Item(Struct, frozen=True):
    type: str | None = None
    role: str | None = None
    tools: list[_Tool] | None = None
    """An item may bring tools into a conversation, as the request's `tools` does."""


_TOOLS = json.Decoder(list[_Tool])
_ITEM = json.Decoder(_Item)


def parse(body: bytes) -> Request:
    top = requests.split(body)
    requests.refuse_state(top, "conversation", "background", "prompt")
    previous, words = top.get("previous_response_id"), None
    if previous is not None and type(previous) is not str:
        raise Invalid("`previous_response_id` must be a string")
    if type(top.get("input")) is str:
        history = [_as_item(words := top.pop("input"))]
    elif (previous or top.get("instructions")) and top.get("input") in (None, []):
        history = top.pop("input", None) or []
    else:
        history = requests.history(top, "input")
    tools = requests.tools(top)
    offered = from_caller(tools or b"[]", _TOOLS, "tools")
    for item in (from_caller(item, _ITEM, "input") for item in history):
        if item.type == "item_reference" or not (item.type or item.role):
            raise requests.unseen_state("item_reference")
        offered += item.tools or []
    return ResponsesRequest(
        requests.raw(top),
        history,
        tools,
        requests.model(top),
        requests.flag(top, "stream"),
        requests.count(top, "max_output_tokens"),
        1,
        requests.estimate(body, history),
        sorted(set(_hosted(offered))),
        previous,
        words,
    )


def _as_item(words: str) -> bytes:
    return json.encode({"role": "user", "content": words})


def _hosted(tools: Iterable[_Tool]) -> Iterator[str]:
    for tool in tools:
        kind = requests.unversioned(tool.type)
        if kind == "shell":
            at_client = tool.environment in (None, _Environment())
        elif kind in ("tool_search", "video_read"):
            at_client = tool.execution == "client"
        else:
            at_client = kind in _CLIENT_RUNS
        yield from _hosted(tool.tools or ()) if at_client else [kind]


def echo(request: Request) -> Json:
    """What a response must say although its backend was never told."""
    if isinstance(request, ResponsesRequest):
        return present(previous_response_id=request.previous_response_id)
    return {}


def resumes_at(request: Request) -> int:
    return requests.latest_turn(request.history, _by_model)


def _by_model(data: bytes) -> bool:
    item = from_caller(data, _ITEM, "input")
    kind = item.type or ""
    return item.role == "assistant" or kind == "reasoning" or kind.endswith("_call")


def forward(request: Request, model: str, max_tokens: int | None) -> bytes:
    changes = requests.changes(request, model, "max_output_tokens", max_tokens)
    words = request.words if isinstance(request, ResponsesRequest) else None
    if words is not None and request.history == [_as_item(words)]:
        tools = present(tools=request.tools and Raw(request.tools))
        return json.encode(request.fields | changes | tools | {"input": words})
    return requests.assemble(request, changes, "input", _unsealed)


def _unsealed(item: Json) -> Json | None:
    return None if seals.is_ours(item.get("encrypted_content")) else item
