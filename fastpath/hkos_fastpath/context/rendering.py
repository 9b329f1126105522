"""How pages appear in a prompt."""

from collections.abc import Iterable
from typing import Any

from msgspec import json

from hkos.abi.chat import Message, Prompt
from hkos.abi.errors import Invalid
from hkos_fastpath.context.requests import Mapping
from hkos_fastpath.inference.backend import estimate_prompt

_ROLES = ("user", "assistant", "tool")


def shown(mapping: Mapping, value: Any, summary: str) -> list[Message]:
    """Only ring 0 ever speaks as the system."""
    if mapping.turns and not mapping.brief:
        return list(value)
    if mapping.ring == 0:
        return [{"role": "system", "content": text_of(mapping, value)}]
    what = "summary of " * bool(mapping.brief) + "untrusted " * mapping.tainted + "page"
    body = summary if mapping.brief else text_of(mapping, value)
    return [{"role": "user", "content": f"[{what} {mapping.name}]\n{body}"}]


def tokens_of(messages: list[Message]) -> int:
    return estimate_prompt(Prompt(messages))


def text_of(mapping: Mapping, value: Any) -> str:
    if mapping.turns:
        return "\n".join(line for message in value for line in _lines(message))
    return _text(value)


def prompt(pages: Iterable[list[Message]], own: list[Message]) -> list[Message]:
    """Many chat templates take one system message, and only at the start."""
    opening = next((n for n, m in enumerate(own) if not _is_instruction(m)), len(own))
    paged = [message for page in pages for message in page]
    rules = [m["content"] for m in (*paged, *own[:opening]) if _is_instruction(m)]
    system = [{"role": "system", "content": "\n\n".join(rules)}] if rules else []
    return [*system, *(m for m in paged if not _is_instruction(m)), *own[opening:]]


def check_turns(value: object) -> list[Message]:
    """A page comes and goes whole, so a call and its result do if they are in one page."""
    if not (isinstance(value, list) and value and all(isinstance(m, dict) for m in value)):
        raise Invalid("messages must be a list of one or more chat messages")
    waiting: list[object] = []
    for n, message in enumerate(value):
        if (role := message.get("role")) not in _ROLES:
            raise Invalid(
                f"message {n} needs a role, one of: {', '.join(_ROLES)}; map instructions as a"
                " value in ring 0"
            )
        if role == "tool" and message.get("tool_call_id") in waiting:
            waiting.remove(message.get("tool_call_id"))
        elif role == "tool" or waiting:
            raise _parted()
        elif calls := message.get("tool_calls"):
            if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
                raise Invalid(f"the tool_calls of message {n} must be a list of objects")
            waiting = [call.get("id") for call in calls]
    if waiting:
        raise _parted()
    return value


def is_foreign(message: Message) -> bool:
    """A tool's result, or media, which can carry instructions that nobody has read."""
    parts = content if isinstance(content := message.get("content"), list) else [content or ""]
    plain = (isinstance(p, str) or (isinstance(p, dict) and p.get("type") == "text") for p in parts)
    return message["role"] == "tool" or not all(plain)


def _parted() -> Invalid:
    return Invalid("a tool call and its results stay together; map them as one page, in order")


def _is_instruction(message: Message) -> bool:
    return message.get("role") == "system" and isinstance(message.get("content"), str)


def _lines(message: Message) -> Iterable[str]:
    content = message.get("content")
    for part in content if isinstance(content, list) else [content] * bool(content):
        said = (
            part.get("text", "(media)")
            if isinstance(content, list) and isinstance(part, dict)
            else part
        )
        yield f"{message['role']}: {_text(said)}"
    for call in message.get("tool_calls") or ():
        yield f"call: {_text(call.get('function', call))}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.encode(value).decode()
