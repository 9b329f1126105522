"""Takes a request apart and puts it together again, without reading its history."""

import re
from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, json

from hkos.abi.chat import MAX_MESSAGES
from hkos.abi.errors import Invalid
from hkos_fastpath.apis import seals
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import MALFORMED, Fields, Json, as_object, deep, from_caller
from hkos_fastpath.inference.backend import BYTES_PER_TOKEN, MEDIA_TOKENS, estimate_tokens

MAX_COUNT = 10_000_000
Top = dict[str, Any]

# `Raw` values would need a second pass over the history, to cut it into items.
_TOP = json.Decoder(dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None])
_MEDIA = "image image_url input_image computer_screenshot input_audio file input_file document"
_MEDIA_TYPES = (*_MEDIA.split(), "container_upload")
_CARRIERS = "url", "image_url", "data", "file_data"
_is_plain = re.compile(rb'\{\s*(?:"role":\s*"\w+",\s*)?"content":\s*"').match
_may_hold_media = re.compile(rb'\\u00[5-7]|"(?:%b)"' % "|".join(_MEDIA_TYPES).encode()).search
_VERSION = re.compile(r"(_preview)?(_\d{4}_?\d\d_?\d\d)?$")
_WORDY = "text refusal content output stdout tool_calls function_call function custom".split()
_encode = json.Encoder().encode

Kind = Annotated[str, Meta(max_length=200)]


class _Message(Struct, frozen=True):
    role: str


class _Plain(Struct, frozen=True, forbid_unknown_fields=True):
    role: str
    content: str


_MESSAGE, _PLAIN = json.Decoder(_Message), json.Decoder(_Plain)


def split(body: bytes) -> Top:
    """The top-level fields. Whatever lies inside a list or an object stays `Raw`."""
    return from_caller(body, _TOP, "body")


def history(top: Top, name: str) -> list[bytes]:
    items = top.pop(name, None)
    if type(items) is not list or not items:
        raise Invalid(f"`{name}` must be a list that is not empty")
    if len(items) > MAX_MESSAGES:
        raise Invalid(f"`{name}` is past the limit of {MAX_MESSAGES} items")
    return list(map(bytes, items))


def tools(top: Top) -> bytes | None:
    return None if (listed := top.pop("tools", None)) is None else _encode(listed)


def raw(top: Top) -> dict[str, Raw]:
    return {name: Raw(_encode(value)) for name, value in top.items()}


def model(top: Top) -> str:
    if type(name := top.get("model")) is not str:
        raise Invalid("`model` must be a string")
    return name


def flag(top: Top, name: str) -> bool:
    if (value := top.get(name)) is not None and type(value) is not bool:
        raise Invalid(f"`{name}` must be true or false")
    return value is True


def count(top: Top, name: str) -> int | None:
    value: int | None = top.get(name)
    if value is not None and not (type(value) is int and 1 <= value <= MAX_COUNT):
        raise Invalid(f"`{name}` must be a whole number from 1 to {MAX_COUNT}")
    return value


def refuse_state(top: Top, *names: str) -> None:
    for name in names:
        if top.get(name) not in (None, False):
            raise unseen_state(name)


def unseen_state(name: str) -> Invalid:
    return Invalid(
        f"`{name}` is refused: it uses state at the provider, which the kernel cannot see "
        "and teams would share; send the content itself"
    )


def estimate(body: bytes, items: list[bytes]) -> int:
    size_bytes = len(body)
    for item in filter(_may_hold_media, filterfalse(_is_plain, items)):
        for part in _media(deep(item, "history")):
            size_bytes += MEDIA_TOKENS * BYTES_PER_TOKEN - _encoded_bytes(part)
    return estimate_tokens(max(size_bytes, 0))


def _encoded_bytes(part: Json) -> int:
    """Only the encoded content is left out of the count. Text beside it is still text."""
    holders = [part, *(inner for inner in part.values() if isinstance(inner, dict))]
    found = (holder.get(name) for holder in holders for name in _CARRIERS)
    return sum(len(value) for value in found if isinstance(value, str))


def _media(node: object) -> Iterator[Json]:
    if isinstance(node, list):
        for part in node:
            yield from _media(part)
    elif isinstance(node, dict) and node.get("type") not in _MEDIA_TYPES:
        yield from _media([node.get("content"), node.get("output")])
    elif isinstance(node, dict):
        source = node.get("source") or node.get("file")
        source = source if isinstance(source, dict) else node
        if source.get("file_id"):
            raise unseen_state("file_id")
        if source.get("type") not in ("text", "content"):
            yield node


def unversioned(kind: str) -> str:
    return _VERSION.sub("", kind, count=1)


def changes(request: Request, model: str, limit: str, max_tokens: int | None) -> Json:
    if max_tokens and not request.max_tokens:
        return {"model": model, limit: max_tokens}
    return {"model": model}


def assemble(
    request: Request, changes: Json, name: str, unsealed: Callable[[Json], Json | None]
) -> bytes:
    """The request with `changes`, which come first, and with its history under `name`.

    A conversation that has been translated holds seals, which mean nothing to this backend and are
    not for its eyes. `unsealed` gives an item without them, or None if nothing is left of it.
    """
    head = changes | request.fields | changes
    if request.tools is not None:
        head["tools"] = Raw(request.tools)
    body = _encode(head | {name: list(map(Raw, request.history))})
    if seals.may_hold_one(body):
        items = (deep(item, name) for item in request.history)
        kept = (unsealed(item) if isinstance(item, dict) else item for item in items)
        return _encode(head | {name: [item for item in kept if item is not None]})
    return body


def opened(request: Request, name: str) -> Fields:
    """The whole request, decoded for translation, with its history under `name`."""
    top = {field: deep(value, field) for field, value in request.fields.items()}
    top[name] = [deep(item, name) for item in request.history]
    return Fields(top | {"tools": deep(request.tools or b"null", "tools")})


def latest_turn(items: list[bytes], by_model: Callable[[bytes], bool]) -> int:
    """Where the last run of the model's own items begins."""
    at = len(items)
    while at and not by_model(items[at - 1]):
        at -= 1
    while at and by_model(items[at - 1]):
        at -= 1
    return at


def is_assistants(message: bytes) -> bool:
    return from_caller(message, _MESSAGE, "messages").role == "assistant"


def gist(item: bytes) -> str:
    """Leaves out ids, statuses, cache marks and reasoning, and ignores how text is wrapped."""
    try:
        return _PLAIN.decode(item).content
    except MALFORMED:
        return "\n".join(filter(None, _texts(deep(item, "history"))))


def _texts(node: object) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, list):
        for part in node:
            yield from _texts(part)
    elif isinstance(node, dict) and node.get("type") != "reasoning":
        for name in _WORDY:
            yield from _texts(node.get(name))
        for name in ("arguments", "input", "action", "operation"):
            if (given := node.get(name)) is not None:
                # Clients parse arguments and write them out again in their own way.
                parsed = as_object(given) if isinstance(given, str) else None
                written = json.encode(given if parsed is None else parsed, order="sorted")
                yield f"{node.get('name') or node.get('type')} {written.decode()}"
