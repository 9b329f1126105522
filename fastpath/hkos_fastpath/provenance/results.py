"""A tool's result, split into what its rule trusts and the rest."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from hkos.abi.tasks import CONFIDENTIAL, UNTRUSTED
from hkos_fastpath.provenance import documents
from hkos_policies.schema import Tool

MAX_WRAPPINGS = 6

_MCP_KEYS = {"content", "structuredContent", "isError", "resultType", "_meta"}
_TEXT_KEYS = {"type", "text", "annotations", "cache_control", "citations", "id", "meta", "_meta"}
_TEXT_KINDS = ("text", "input_text", "output_text")


class Split(Struct):
    trusted: dict[str, list[str]] = {}
    """Texts, by the entry of the rule's `trusted` that vouches for them."""
    untrusted: list[str] = []
    whole: bool = True
    """False if reading it may have dropped some of its text, as YAML's anchors are."""

    def labels(self, rule: Tool | None) -> list[str]:
        secret = bool(rule and rule.confidential)
        return [UNTRUSTED] * bool(self.untrusted or not self.whole) + [CONFIDENTIAL] * secret


def labels_of_result(rule: Tool | None, result_json: bytes, failed: bool = False) -> list[str]:
    return split(rule, result_json.decode(errors="replace"), failed).labels(rule)


def split(rule: Tool | None, text: str, failed: bool) -> Split:
    parts, trusted = Split(), rule.trusted if rule else []
    # Plain text can look like YAML, and whoever wrote a line of it would then choose its fields.
    loose = bool(rule and rule.yaml) and len(text) <= documents.MAX_SLOW_CHARS
    parts.whole = not loose or "*" in trusted
    parse = documents.parse if loose else documents.parse_json
    for document, erred in _unwrapped(text, failed, MAX_WRAPPINGS, parse):
        # An error often quotes what it was asked, so none of it is trusted.
        _sort(document, [] if erred else trusted, parts)
    return parts


def unwrapped(text: str) -> list[Any]:
    """The JSON documents in a result, or its plain text."""
    return [each for each, _ in _unwrapped(text, False, MAX_WRAPPINGS, documents.parse_json)]


def texts(value: Any) -> Iterator[str]:
    """Every key, string and number in `value`."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += [*value.values(), *value]
        elif isinstance(value, list):
            stack += value
        elif value not in (None, "") and not isinstance(value, bool):
            yield str(value)


def _unwrapped(
    value: Any, failed: bool, room: int, parse: Callable[[str], Any]
) -> Iterator[tuple[Any, bool]]:
    """The documents in a result, out of their strings, text blocks and MCP envelopes."""
    if room and isinstance(value, str) and (inner := parse(value)) != value:
        yield from _unwrapped(inner, failed, room - 1, parse)
    elif room and _is_text(value):
        yield from _unwrapped(value["text"], failed, room - 1, parse)
    elif room and isinstance(value, list) and any(map(_is_text, value)):
        for block in value:
            yield from (
                _unwrapped(block, failed, room, parse) if _is_text(block) else [(block, True)]
            )
    elif room and _is_envelope(value):
        failed, blocks = failed or bool(value.get("isError")), value.get("content", [])
        structured = value.get("structuredContent")
        # Servers wrap a lone string like this, and it is read once, as the text.
        if not (blocks and _is_text(blocks[0]) and structured == {"result": blocks[0]["text"]}):
            yield structured, failed
        for block in blocks:
            yield from _unwrapped(block, failed or not _is_text(block), room - 1, parse)
    else:
        yield value, failed


def _is_text(block: Any) -> bool:
    texty = isinstance(block, dict) and block.get("type") in _TEXT_KINDS
    return texty and isinstance(block.get("text"), str) and block.keys() <= _TEXT_KEYS


def _is_envelope(value: Any) -> bool:
    if not (isinstance(value, dict) and value.keys() <= _MCP_KEYS):
        return False
    blocks = value.get("content", [])
    typed = isinstance(blocks, list) and all(isinstance(b, dict) and "type" in b for b in blocks)
    return typed and ("content" in value or "structuredContent" in value)


def _sort(document: Any, trusted: list[str], parts: Split) -> None:
    if "*" in trusted:
        parts.trusted.setdefault("*", []).extend(texts(document))
        return
    # Each value goes with the dotted paths that lead through it, and what is left of each.
    stack = [(document, [(name, name.split(".")) for name in trusted])]
    while stack:
        value, paths = stack.pop()
        if isinstance(value, list):
            stack += [(item, paths) for item in value]
        elif isinstance(value, dict):
            for key, inner in value.items():
                if all(key != left[0] for _, left in paths):
                    parts.untrusted.append(key)
                onward = [(name, left[1:]) for name, left in paths if left[0] in (key, "*")]
                ended = (name for name, left in onward if not left)
                if field := next(ended, None):
                    parts.trusted.setdefault(field, []).extend(texts(inner))
                else:
                    stack.append((inner, onward))
        else:
            parts.untrusted += texts(value)
