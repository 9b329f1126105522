"""The messages of the internal form: checking them, building them and pairing their calls."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import ValidationError, convert

from hkos.abi.chat import Message, Prompt, ToolCall
from hkos.abi.errors import Invalid
from hkos_fastpath.apis import seals
from hkos_fastpath.apis.decoding import Fields, Json, present

CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
TOOL_CHOICES = ("auto", "none", "required")
NO_PARAMETERS = {"type": "object", "properties": {}}
ANY_OBJECT = {"type": "object"}


def prompt(messages: list[Message], **fields: Any) -> Prompt:
    """Joins the opening system messages, since many chat templates take only one."""
    n = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if n > 1:
        system = "\n\n".join(text_of(message) for message in messages[:n])
        messages = [{"role": "system", "content": system}, *messages[n:]]
    try:
        return convert(present(messages=messages, **fields), Prompt)
    except ValidationError as fault:
        raise Invalid(f"the request is malformed: {fault}") from None


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def image(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": present(url=url, detail=detail)}


def call(made: ToolCall) -> Json:
    function = {"name": made.name, "arguments": made.arguments}
    return {"id": made.id, "type": "function", "function": function}


def tool(name: str, description: str, parameters: Json, strict: bool | None) -> Json:
    function = present(name=name, description=description, parameters=parameters, strict=strict)
    return {"type": "function", "function": function}


def turn(role: str, parts: list[Json], **fields: object) -> Message:
    """Text alone becomes a string, which every server takes."""
    if role not in ("user", "tool") and any(part["type"] != "text" for part in parts):
        raise Invalid(f"an image in a message of role `{role}` cannot be translated")
    message: Message = {"role": role, "content": parts}
    if all(part["type"] == "text" for part in parts):
        message["content"] = text_of(message, "" if role == "assistant" else "\n\n")
    return message | {name: value for name, value in fields.items() if value}


def model_turn(
    parts: list[Json], calls: list[Json], reasoning: str, signatures: Iterable[str]
) -> Message:
    """Only a seal is kept. Any other signature is of the caller's API, not the backend's."""
    seal = max(filter(seals.is_ours, signatures), key=len, default="")
    seal = "" if seal == seals.MARK else seal
    return turn(
        "assistant", parts, tool_calls=calls, reasoning_content=reasoning, reasoning_seal=seal
    )


def parts_of(message: Message) -> list[Json]:
    content = message.get("content") or []
    return [text(content)] if isinstance(content, str) else content


def text_of(message: Message, between: str = "\n\n") -> str:
    return between.join(part["text"] for part in parts_of(message) if part["type"] == "text")


def flagged(result: Message) -> Message:
    """A tool's result, for an API that can say only in words that the tool failed."""
    if not result.get("is_error"):
        return result
    parts = [text("The tool call failed."), *parts_of(result)]
    return turn("tool", parts, tool_call_id=result["tool_call_id"])


def checked(message: Fields) -> Message:
    """A message in the form of Chat Completions, with nothing left that cannot be carried."""
    role, words = message.need("role", str), message.text("content")
    parts = [*map(_part, message.each("content"))] if words is None else [text(words)]
    match role:
        case "system" | "developer" | "user":
            made = turn("user" if role == "user" else "system", parts)
        case "tool":
            made = turn(role, parts, is_error=message.take("is_error", bool))
            made["tool_call_id"] = message.need("tool_call_id", str)
        case "assistant":
            made = model_turn(
                [*parts, text(message.take("refusal", str, ""))],
                [_call(each) for each in message.each("tool_calls")],
                message.take("reasoning_content", str, "") or message.take("reasoning", str, ""),
                [message.take("reasoning_seal", str, "")],
            )
        case _:
            raise message.refuse("role", role)
    message.close("name", "annotations", "parsed", "reasoning", *CACHE_MARKS)
    return made


def _part(part: Fields) -> Json:
    match kind := part.need("type", str):
        case "text" | "refusal":
            made = text(part.need(kind, str))
        case "image_url":
            source = part.inside(kind)
            made = image(source.need("url", str), source.take("detail", str))
            source.close()
        case _:
            raise part.refuse("type", kind)
    part.close(*CACHE_MARKS)
    return made


def _call(given: Fields) -> Json:
    if (kind := given.take("type", str, "function")) != "function":
        raise given.refuse("type", kind)
    function = given.inside("function")
    name, arguments = function.need("name", str), function.take("arguments", str, "")
    made = call(ToolCall(given.need("id", str), name, arguments))
    function.close("parsed_arguments")
    given.close("index")
    return made


class Ids:
    """Gives out call ids that every API takes, and none twice. Good ones are left as they are."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def unique(self, wanted: str) -> str:
        id = re.sub(r"[^\w-]", "_", wanted[:64], flags=re.ASCII) or "call"
        n = len(self._taken)
        while id in self._taken:
            id, n = f"{id[:52]}_{n}", n + 1
        self._taken.add(id)
        return id


def paired(messages: list[Message]) -> list[Message]:
    """The messages, checked, with an id of its own for each call and its result.

    Models reuse ids, so a result answers the first open call with its id in the latest turn that
    has one. An id depends only on what precedes it, which keeps the backend's prefix cache warm.
    """
    ids = Ids()
    waiting: dict[str, list[str]] = {}
    made = [checked(Fields(message, f"messages[{n}]")) for n, message in enumerate(messages)]
    for message in made:
        opened: dict[str, list[str]] = {}
        for each in message.get("tool_calls", ()):
            old, each["id"] = each["id"], ids.unique(each["id"])
            opened.setdefault(old, []).append(each["id"])
        waiting |= opened
        if message["role"] == "tool":
            if not waiting.get(old := message["tool_call_id"]):
                raise Invalid(f'the tool result with id "{old[:80]}" answers no call')
            message["tool_call_id"] = waiting[old].pop(0)
    return made
