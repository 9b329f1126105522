"""The structure in a text: JSON, a Python repr, or YAML. Nothing is evaluated or constructed.

Numbers stay as they were written. A text with a repeated key or a comment is left as text, since
either is what breaking out of a carelessly quoted field looks like.
"""

import ast
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import yaml

MAX_DEPTH = 64
MAX_SLOW_CHARS = 512 << 10
"""For YAML and reprs, which take about a second for each megabyte."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS = {"null": None, "true": True, "false": False, "": None}


def parse(text: str) -> Any:
    """What `text` encodes, or `text` itself."""
    body = text.strip()
    if body == "None":
        return None
    bracketed = body.startswith(("{", "[", "("))
    slow: list[Callable[[str], Any]] = (
        [_python if bracketed else _yaml] if len(body) <= MAX_SLOW_CHARS else []
    )
    for reader in (_json, *slow):
        try:
            return reader(body)
        except (ValueError, SyntaxError, RecursionError, MemoryError, yaml.YAMLError):
            continue
    return text


def parse_json(text: str) -> Any:
    try:
        return _json(text)
    except (ValueError, RecursionError):
        return text


def _mapping(pairs: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    mapping = {key: value for key, value in pairs if isinstance(key, str)}
    if len(mapping) < len(pairs):
        raise ValueError("a key is repeated, or is not text")
    return mapping


_json = json.JSONDecoder(
    object_pairs_hook=_mapping, parse_int=str, parse_float=str, parse_constant=str
).decode


def _python(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        node = ast.parse(text, mode="eval").body
    if "#" in text and ("\n" in text or node.end_col_offset != len(text.encode())):
        raise ValueError("it may have a comment")
    return _literal(node, MAX_DEPTH)


def _literal(node: ast.expr | None, room: int) -> Any:
    match node if room else None:
        case ast.Constant(value=value):
            return value if value is None or isinstance(value, str | bool) else repr(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return repr(-number)
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [_literal(item, room - 1) for item in items]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return _mapping([(_literal(k, room - 1), _literal(v, room - 1)) for k, v in pairs])
        case ast.Call(func=ast.Name() | ast.Attribute(value=ast.Name()), args=args, keywords=named):
            fields = _mapping([(field.arg, _literal(field.value, room - 1)) for field in named])
            return [*(_literal(arg, room - 1) for arg in args), fields]
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return f"{owner}.{name}"
    raise ValueError("not a literal")


def _yaml(text: str) -> Any:
    if ":" not in text and not text.startswith("- "):
        raise ValueError("not a collection")
    stack: list[list[Any]] = [[]]
    read = 0
    event: Any
    for event in yaml.parse(text, _LOADER):
        if "#" in text[read : event.start_mark.index] or getattr(event, "tag", None):
            raise ValueError("a comment or a tag")
        read = max(read, event.end_mark.index)
        if isinstance(event, yaml.ScalarEvent):
            stack[-1].append(event.value if event.style else _WORDS.get(event.value, event.value))
        elif isinstance(event, yaml.AliasEvent):
            stack[-1].append(None)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > MAX_DEPTH:
                raise ValueError("too deep")
            stack.append([])
        elif isinstance(event, yaml.CollectionEndEvent):
            items = stack.pop()
            keyed = isinstance(event, yaml.MappingEndEvent)
            pairs = list(zip(items[::2], items[1::2], strict=False))
            stack[-1].append(_mapping(pairs) if keyed else items)
    (document,) = stack[0]
    if not isinstance(document, dict | list):
        raise ValueError("not a collection")
    return document
