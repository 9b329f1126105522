"""A Chat Completions request, as far as relaying reads it."""

from msgspec import Raw, Struct, json

from hkos_fastpath.apis import requests
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Json, from_caller


class _Tool(Struct, frozen=True):
    type: requests.Kind = "function"


class _Options(Struct, frozen=True):
    include_usage: bool | None = None


_TOOLS = json.Decoder(list[_Tool])
_OPTIONS: json.Decoder[_Options | None] = json.Decoder(_Options | None)


def parse(body: bytes) -> Request:
    top = requests.split(body)
    history, tools = requests.history(top, "messages"), requests.tools(top)
    hosted = [] if top.get("web_search_options") is None else ["web_search"]
    if tools:
        kinds = [tool.type for tool in from_caller(tools, _TOOLS, "tools")]
        hosted += [requests.unversioned(k) for k in kinds if k not in ("function", "custom")]
        hosted = sorted(set(hosted))
    limit = requests.count(top, "max_tokens")
    if successor := requests.count(top, "max_completion_tokens"):
        # Servers differ on which of the two wins, so the budget must allow for either.
        limit = max(limit or 0, successor)
    request = Request(
        requests.raw(top),
        history,
        tools,
        requests.model(top),
        requests.flag(top, "stream"),
        limit,
        requests.count(top, "n") or 1,
        requests.estimate(body, history),
        hosted,
    )
    if "stream_options" in top:
        wants_usage(request)
    return request


def wants_usage(request: Request) -> bool:
    options = from_caller(request.fields.get("stream_options", b"null"), _OPTIONS, "stream_options")
    return bool(options and options.include_usage)


def resumes_at(request: Request) -> int:
    return requests.latest_turn(request.history, requests.is_assistants)


def forward(request: Request, model: str, max_tokens: int | None) -> bytes:
    changes = requests.changes(request, model, "max_tokens", max_tokens)
    if request.stream:
        given = json.decode(
            request.fields.get("stream_options", b"null"), type=dict[str, Raw] | None
        )
        changes["stream_options"] = (given or {}) | {"include_usage": True}
    return requests.assemble(request, changes, "messages", _unsealed)


def _unsealed(message: Json) -> Json:
    return {name: value for name, value in message.items() if name != "reasoning_seal"}
