"""Rewrites a conversation as plain turns, for chat templates that know nothing of tools.

A turn's text depends on nothing that follows it, nor on `tool_choice`. So each request of a
conversation extends the one before, and finds it in the prefix cache.
"""

from typing import Any

from msgspec import Struct, ValidationError, convert, json

from hkos.abi.chat import Function, Prompt
from hkos.abi.errors import Invalid

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
TOOLS = (
    "You can use these tools:\n%s\n\n"
    f'To use a tool, reply with {CALL_OPEN}{{"name": "...", "arguments": {{...}}}}{CALL_CLOSE}. '
    "Otherwise answer in plain sentences."
)
"""Tools and results are put in words: a small model parrots JSON objects, and overlooks tags."""

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "user",
}


class _Part(Struct, frozen=True):
    type: str
    text: str = ""
    refusal: str = ""


class _Function(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Struct, frozen=True):
    function: _Function
    id: str | None = None


class _Message(Struct, frozen=True):
    role: str
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


def turns(prompt: Prompt) -> list[tuple[str, str]]:
    """Roles and texts. Neighbours differ in role, as many templates demand."""
    try:
        messages = convert(prompt.messages, list[_Message])
    except ValidationError as fault:
        raise Invalid(f"malformed messages: {fault}") from None
    said: list[tuple[str, str]] = []
    called: dict[str | None, str] = {}
    for message in messages:
        called |= {call.id: call.function.name for call in message.tool_calls or ()}
        said.append(_turn(message, called.get(message.tool_call_id, "the tool")))
    if prompt.tools:
        # After the system prompt, which agents with different tools can then share.
        at = next((i for i, (role, _) in enumerate(said) if role != "system"), len(said))
        listed = "\n".join(_describe(tool.function) for tool in prompt.tools)
        said.insert(at, ("system", TOOLS % listed))
    merged: list[tuple[str, list[str]]] = []
    for role, text in said:
        if not merged or merged[-1][0] != role:
            merged.append((role, []))
        merged[-1][1].append(text)
    return [(role, "\n\n".join(texts)) for role, texts in merged]


def call_head(name: str) -> str:
    """A call, up to the space before its arguments: tokens begin with their space."""
    return f'{CALL_OPEN}{{"name": {dump(name)}, "arguments":'


def dump(value: object) -> str:
    """JSON on one line, spaced as models are used to seeing it."""
    return json.format(json.encode(value), indent=0).decode()


def _describe(tool: Function) -> str:
    return f"- {tool.name}: {tool.description} Arguments: {dump(tool.parameters)}"


def _turn(message: _Message, tool: str) -> tuple[str, str]:
    if message.role not in ROLES:
        raise Invalid(f'the embedded engine takes no messages with role "{message.role[:40]}"')
    if isinstance(message.content, list):
        text = "\n".join(map(_text, message.content))
    else:
        text = message.content or message.refusal or ""
    if message.role == "tool":
        text = f"Result of {tool}: {text}"
    calls = [_call(call.function) for call in message.tool_calls or ()]
    return ROLES[message.role], "\n".join(filter(None, [text, *calls]))


def _text(part: _Part) -> str:
    if part.type not in ("text", "refusal"):
        raise Invalid(f'the embedded engine takes only text, not "{part.type[:40]}" content')
    return part.text or part.refusal


def _call(function: _Function) -> str:
    given = function.arguments or "{}"
    arguments = given if isinstance(given, str) else dump(given)
    return f"{call_head(function.name)} {arguments}}}{CALL_CLOSE}"
