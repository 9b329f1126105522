"""The items of a response's output, and which of them are calls."""

from msgspec import Struct

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis import replies
from hkos_fastpath.apis.decoding import Json, dumps, view
from hkos_fastpath.apis.verdicts import qualified

_PROVIDER_RUNS = frozenset(
    "web_search_call file_search_call code_interpreter_call image_generation_call mcp_call "
    "clock_call program".split()
)
_MARKS_OF_A_CALL = ("call_id", "arguments", "input", "action")
_ENVELOPE = ("type", "id", "call_id", "status", "name", "namespace", "caller", "created_by")


class Summary(Struct, frozen=True, tag_field="type", tag="summary_text"):
    text: str


class Reasoning(Struct, frozen=True, tag_field="type", tag="reasoning"):
    id: str
    summary: list[Summary]
    encrypted_content: str


class Part(Struct, frozen=True):
    text: str = ""
    refusal: str = ""


class Item(Struct, frozen=True):
    """The fields that the kernel reads, of an item of any kind."""

    type: str
    id: str | None = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    content: list[Part] | str | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None

    @property
    def parts(self) -> list[Part]:
        return [Part(self.content)] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        return "".join(p.text + p.refusal for p in self.parts) if self.type == "message" else ""

    @property
    def reasoning(self) -> str:
        parts = self.summary or self.parts if self.type == "reasoning" else []
        return "\n\n".join(part.text for part in parts)


def is_call(item: Json) -> bool:
    """Whether the client might run it. A kind that is not known is judged by its looks."""
    kind, place = item["type"], item.get("environment")
    if kind in _PROVIDER_RUNS or kind.endswith("_output") or item.get("execution") == "server":
        return False
    if kind == "shell_call" and isinstance(place, dict):
        return place.get("type") != "container_reference"
    return kind.endswith("_call") or any(mark in item for mark in _MARKS_OF_A_CALL)


def as_call(item: Json) -> ToolCall:
    known = view(item, Item)
    rest = {field: v for field, v in item.items() if field not in _ENVELOPE and v not in (None, [])}
    match known.type:
        case "function_call":
            given = item.get("arguments") or ""
        case "custom_tool_call":
            given = {"input": view(item.get("input", ""), str)}
        case "local_shell_call" | "shell_call" if "action" in rest:
            given = rest["action"]
        case _ if len(rest) == 1 and rest.keys() & {"arguments", "action", "operation"}:
            (given,) = rest.values()
        case _:
            given = rest
    name = qualified(known.namespace, known.name or known.type.removesuffix("_call"))
    if known.type in ("function_call", "custom_tool_call") and not known.name:
        name = ""
    id = known.call_id or known.id or ""
    return replies.named(ToolCall(id, name, given if isinstance(given, str) else dumps(given)))


def message(text: str) -> Json:
    head = {"type": "message", "id": replies.new_id("msg_"), "role": "assistant"}
    return head | {"status": "completed", "content": [output_text(text)]}


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
