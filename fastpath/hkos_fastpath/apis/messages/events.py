"""The blocks of a message, and the events that stream them."""

from msgspec import Struct, json

from hkos.abi.chat import Stop, ToolCall
from hkos_fastpath.apis import sse
from hkos_fastpath.apis.decoding import MALFORMED, Json, dumps, view
from hkos_fastpath.apis.requests import unseen_state
from hkos_fastpath.apis.verdicts import qualified

_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_ENVELOPE = ("type", "id", "name", "toolset_name", "caller")
PROVIDER_RUNS = ("server_tool_use", "mcp_tool_use")


class Block(Struct, frozen=True):
    """The fields that the kernel reads, of a block of any kind."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    toolset_name: str | None = None


class Thinking(Struct, frozen=True, tag_field="type", tag="thinking"):
    thinking: str
    signature: str


class Redacted(Struct, frozen=True, tag_field="type", tag="redacted_thinking"):
    data: str


class _Typed(Struct, frozen=True):
    type: str


_TYPED = json.Decoder(_Typed)


def is_output(data: bytes) -> bool:
    try:
        return _TYPED.decode(data).type not in ("message_start", "ping", "error")
    except MALFORMED:
        return False


def is_call(block: Json) -> bool:
    """Whether the client might run it. A kind that is not known is judged by its looks."""
    kind = block["type"]
    looks = kind.endswith(("_use", "_call")) or "input" in block or "arguments" in block
    return looks and kind not in PROVIDER_RUNS


def as_call(block: Json, arguments: str) -> ToolCall:
    """`arguments` is what was streamed, which takes the place of what the block began with."""
    known = view(block, Block)
    if not arguments:
        rest = {field: value for field, value in block.items() if field not in _ENVELOPE}
        given = block.get("input", block.get("arguments", rest))
        arguments = given if isinstance(given, str) else dumps(given)
    name = known.name if known.type == "tool_use" else known.name or known.type
    return ToolCall(known.id, qualified(known.toolset_name, name), arguments)


def stop_of(reason: str | None, calls: bool) -> Stop | None:
    match reason:
        case None:
            return None
        case "tool_use" | "end_turn" | "stop_sequence":
            return "tools" if calls else "end"
        case "refusal":
            return "filtered"
    return "length"


def error(status: int, code: str, message: str) -> bytes:
    return json.encode(_error(status, code, message))


def failure(status: int, code: str, message: str) -> bytes:
    return sse.named([_error(status, code, message)])


def _error(status: int, code: str, message: str) -> Json:
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    error: Json = {"type": kind, "message": message, "code": code}
    if message == str(unseen_state("thread")):
        # The SDK's tool runner asks for a thread by default. Told this, it goes on without one.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def start(index: int, block: Json) -> Json:
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index: int, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def stop(index: int) -> Json:
    return {"type": "content_block_stop", "index": index}


def played(index: int, block: Json) -> list[Json]:
    """All the events of a block that is already whole."""
    if block["type"] == "text":
        more = delta(index, "text_delta", text=block.get("text", ""))
        return [start(index, block | {"text": ""}), more, stop(index)]
    if block["type"] == "tool_use":
        more = delta(index, "input_json_delta", partial_json=dumps(block.get("input", {})))
        return [start(index, block | {"input": {}}), more, stop(index)]
    return [start(index, block), stop(index)]


def ending(message: Json) -> Json:
    how = {field: message.get(field) for field in ("stop_reason", "stop_sequence")}
    usage = message.get("usage") or {"output_tokens": 0}
    return {"type": "message_delta", "delta": how, "usage": usage}
