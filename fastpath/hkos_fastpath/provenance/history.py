"""Who said what in a conversation, in the form of any model API."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec import DecodeError, Raw, Struct, json

MAX_WAITING = 256
LATE = "\0"

Kind = Literal[
    "user", "program", "model", "memory", "tainted", "result", "foreign", "channel", "label"
]
Waiting = list[tuple[str, str]]
"""The id and the tool of each call that has no result yet, oldest first."""

_TEXTS = ("text", "input_text", "output_text")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "refusal")
_BUILT_IN = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call")
_CALLS = ("tool_use", "function_call", "custom_tool_call", *_BUILT_IN)
_REPLY_KEYS = {"usage", "stop", "stop_reason", "object", "role", "status"}


class Seen(Struct, frozen=True):
    kind: Kind
    text: str
    """Plain if the user's, and otherwise often JSON."""
    name: str = ""
    failed: bool = False


def read_item(item: bytes, waiting: Waiting) -> Iterator[Seen]:
    """One message or input item. It updates `waiting`."""
    match _decode(item):
        case str() as text:
            yield Seen("user", text)
        case dict() as message:
            yield from _message(message, waiting)
        case _:
            yield Seen("foreign", item.decode(errors="replace"))


def system_in(fields: Mapping[str, Raw]) -> Raw | None:
    """The system prompt of a request, in an API that keeps it apart from the history."""
    return fields.get("system") or fields.get("instructions")


def read_system(system: bytes) -> Iterator[Seen]:
    return _message({"role": "system", "content": _decode(system)}, [])


def read_reply(said: bytes) -> Iterator[Seen]:
    """Without its ids and token counts, which would otherwise be the first sight of a number."""
    reply = _decode(said)
    match reply if isinstance(reply, dict) and reply.keys() & {"choices", *_REPLY_KEYS} else None:
        case {"choices": [{"message": dict()}, *_] as choices}:
            messages = [choice.get("message") for choice in choices if isinstance(choice, dict)]
        case {"output": list() as messages}:
            pass
        case {"content": list()} | {"role": "assistant"}:
            messages = [reply]
        case {"text": str() as text, "tool_calls": list() as calls}:
            messages = [{"content": text, "tool_calls": calls}]
        case _:
            yield Seen("model", said.decode(errors="replace"))
            return
    for message in messages:
        if isinstance(message, dict):
            yield from _message(message | {"role": "assistant"}, [])


def _decode(data: bytes) -> Any:
    try:
        return json.decode(data)
    except (DecodeError, UnicodeError, RecursionError):
        return data


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.encode(value).decode()
    except RecursionError:
        return "(nested too deeply to read)"


def _message(message: dict[str, Any], waiting: Waiting) -> Iterator[Seen]:
    role, content = message.get("role"), message.get("content")
    if message.get("type") not in (None, "message"):
        yield _block(message, "foreign", waiting)
    elif role in ("tool", "function"):
        yield _result(message.get("tool_call_id"), content, message, waiting)
    elif role in ("system", "developer", "user", "assistant"):
        speaker: Kind = "model" if role == "assistant" else "user"
        blocks = content if isinstance(content, list) else [content] * (content is not None)
        said = [_block(block, speaker, waiting) for block in blocks]
        yield from said
        if speaker == "model":
            yield from _chat_calls(message, waiting)
        elif role == "user" and any(seen.kind == "user" for seen in said):
            # A call left unanswered must not claim a later one's result, but its own may yet come.
            waiting[:] = [(LATE + id.removeprefix(LATE), tool) for id, tool in waiting[-64:]]
    else:
        yield Seen("foreign", _text(message))


def _chat_calls(message: dict[str, Any], waiting: Waiting) -> Iterator[Seen]:
    if thought := message.get("reasoning_content"):
        yield Seen("model", _text(thought))
    calls = message.get("tool_calls")
    for call in [*(calls if isinstance(calls, list) else []), message.get("function_call")]:
        if isinstance(call, dict):
            body = call.get("function") or call.get("custom")
            yield _call(call.get("id"), body if isinstance(body, dict) else call, waiting)


def _block(block: Any, speaker: Kind, waiting: Waiting) -> Seen:
    if isinstance(block, str):
        return Seen(speaker, block)
    kind = str(block.get("type")) if isinstance(block, dict) else ""
    if kind in _TEXTS and isinstance(block.get("text"), str):
        return Seen(speaker, block["text"])
    if kind in _CALLS:
        return _call(block.get("call_id", block.get("id")), block, waiting)
    if kind in _THOUGHTS:
        return Seen("model", _text([block.get(k) for k in (kind, "summary", "content")]))
    if kind == "tool_result":
        return _result(block.get("tool_use_id"), block.get("content"), block, waiting)
    if kind.removesuffix("_output") in _CALLS:
        return _result(block.get("call_id", block.get("id")), block.get("output"), block, waiting)
    if kind in ("image", "image_url", "input_image", "input_audio"):
        return Seen("foreign", "", kind)  # It can carry instructions, but has no text to search.
    return Seen("foreign", _text(block), kind[:64])


def _call(id: Any, call: dict[str, Any], waiting: Waiting) -> Seen:
    name = _text(call.get("name") or _text(call.get("type")).removesuffix("_call"))
    if namespace := call.get("namespace"):
        name = f"{_text(namespace)}__{name}"
    if len(waiting) < MAX_WAITING:
        waiting.append((_text(id), name))
    bodies = (call[key] for key in ("arguments", "input", "action", "operation") if key in call)
    return Seen("model", _text(next(bodies, "")))


def _result(id: Any, content: Any, holder: dict[str, Any], waiting: Waiting) -> Seen:
    id = _text(id)
    found = (n for name in (id, LATE + id) for n, call in enumerate(waiting) if call[0] == name)
    paired, tool = (id, "") if (at := next(found, None)) is None else waiting.pop(at)
    # A late result takes its tool's labels, and vouches for nothing.
    return Seen("result", _text(content), tool, bool(holder.get("is_error")) or paired != id)
