"""Rewrites a conversation as plain turns, for chat templates that know nothing of tools.

A turn's text depends on nothing that follows it, nor on `tool_choice`. So each request of a
conversation extends the one before, and finds it in the prefix cache.
"""

from typing import Any

from msgspec import Struct, ValidationError, convert, json

from hkos.abi.chat import Prompt
from hkos.abi.errors import Invalid

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
TOOLS = f"""You have these tools:
%s

To use one, reply with only \
{CALL_OPEN}{{"name": <its name>, "arguments": <a JSON object>}}{CALL_CLOSE}"""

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


class _Message(Struct, frozen=True):
    role: str
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


def turns(prompt: Prompt) -> list[tuple[str, str]]:
    """Roles and texts. Neighbours differ in role, as many templates demand."""
    try:
        said = [_turn(message) for message in convert(prompt.messages, list[_Message])]
    except ValidationError as fault:
        raise Invalid(f"malformed messages: {fault}") from None
    if prompt.tools:
        # After the system prompt, which agents with different tools can then share.
        at = next((i for i, (role, _) in enumerate(said) if role != "system"), len(said))
        listed = "\n".join(dump(tool.function) for tool in prompt.tools)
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


def _turn(message: _Message) -> tuple[str, str]:
    if message.role not in ROLES:
        raise Invalid(f'the embedded engine takes no messages with role "{message.role[:40]}"')
    if isinstance(message.content, list):
        text = "\n".join(map(_text, message.content))
    else:
        text = message.content or message.refusal or ""
    if message.role == "tool":
        text = f"<tool_response>{text}</tool_response>"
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
