"""Grammars for JSON Schemas.

The pipeline has a translator of its own, but it allows any amount of whitespace, in which a small
model runs away, and it breaks on a schema that it dislikes. This one allows a single layout, and
may offer fewer values than the schema does: properties come in order, and none is invented.
"""

import math
from fractions import Fraction
from typing import Annotated, Any
from urllib.parse import unquote

from msgspec import Meta, Struct, ValidationError, convert

from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine import numerals, patterns
from hkos_fastpath.inference.engine.ebnf import MAX_REPEATS, QUOTE, Grammar, literal
from hkos_fastpath.inference.engine.transcript import dump

Schema = dict[str, Any] | bool
Size = Annotated[int, Meta(ge=0)]

MAX_VISITS = 2000
MAX_DIGITS = 19
DECIMALS = 9
COMMA, EMPTY = literal(", "), literal("")
CHARACTER = r'([^"\\\x00-\x1f] | "\\" ["\\/bfnrt])'
TYPES = ["object", "array", "string", "number", "boolean", "null"]
DATE = (
    r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(19|20)(0[48]|[2468][048]|[13579][26])-02-29"
)
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(Z|[+-](0\d|1[0-4]):[0-5]\d)"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"({DATE})T{TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
UNSUPPORTED = frozenset(
    {"not", "if", "contains", "uniqueItems", "multipleOf", "patternProperties", "$dynamicRef"}
    | {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
)


class Node(Struct, frozen=True, rename="camel"):
    """The keywords that constrain a value by themselves."""

    type: str | list[str] | None = None
    enum: list[Any] | None = None
    properties: dict[str, Schema] | None = None
    required: list[str] = []
    additional_properties: Schema | None = None
    property_names: dict[str, Any] = {}
    items: Schema = True
    prefix_items: list[Schema] = []
    min_items: Size = 0
    max_items: Size | None = None
    min_length: Size = 0
    max_length: Size | None = None
    pattern: str | None = None
    format: str = ""
    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: int | float | None = None
    exclusive_maximum: int | float | None = None


KEYWORDS = {*Node.__struct_encode_fields__, "const", "$ref", "allOf", "anyOf", "oneOf"}


def translate(schema: Schema, grammar: Grammar, what: str) -> str:
    """Add the rules for `schema`, and return the name of the first."""
    try:
        return _Translator(schema, grammar).value(schema)
    except (Invalid, ValidationError) as fault:
        raise Invalid(f"the embedded engine cannot follow {what}: {fault}") from None
    except RecursionError:
        raise Invalid(f"the embedded engine cannot follow {what}: it nests too deeply") from None


class _Translator:
    def __init__(self, root: Schema, grammar: Grammar) -> None:
        self._root, self._grammar = root, grammar
        self._visits = 0

    def value(self, schema: Schema, via: frozenset[str] = frozenset()) -> str:
        """`via` holds the references followed since the last bracket, to catch an empty cycle."""
        self._visits += 1
        if self._visits > MAX_VISITS:
            raise Invalid(f"it has more than {MAX_VISITS} parts")
        rest: dict[str, Any]
        match _keywords(schema):
            case {"$ref": ref, **rest}:
                return self._reference(convert(ref, str), rest, via)
            case {"allOf": parts, **rest}:
                for part in convert(parts, list[Schema]):
                    rest = _both(rest, part)
                return self.value(rest, via)
            case {"anyOf": options, **rest} | {"oneOf": options, **rest}:
                offered = [o for o in convert(options, list[Schema]) if o is not False]
                return self._grammar.either(self.value(_both(rest, o), via) for o in offered)
            case {"const": constant}:
                return self._grammar.rule(literal(dump(constant)))
            case keywords if keywords:
                return self._plain(convert(keywords, Node))
        return self._grammar.shared(("anything",), lambda: self.value({"type": TYPES}))

    def _reference(self, ref: str, rest: dict[str, Any], via: frozenset[str]) -> str:
        if ref in via:
            raise Invalid(f"$ref {ref[:80]} leads only to itself")
        start, *steps = unquote(ref).split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            members = target if isinstance(target, dict) else {}
            if isinstance(target, list):
                members = {str(at): member for at, member in enumerate(target)}
            target = members.get(step.replace("~1", "/").replace("~0", "~"))
        if not isinstance(target, dict | bool):
            raise Invalid(f"$ref {ref[:80]} names no part of it")
        if rest:
            return self.value(_both(rest, target), via | {ref})
        return self._grammar.shared((self, ref), lambda: self.value(target, via | {ref}))

    def _plain(self, node: Node) -> str:
        if node.enum is not None:
            return self._grammar.either(literal(dump(member)) for member in node.enum)
        kinds = node.type or (["object"] if node.properties else TYPES)
        kinds = [kinds] if isinstance(kinds, str) else list(dict.fromkeys(kinds))
        return self._grammar.either(self._typed(kind, node) for kind in kinds)

    def _typed(self, kind: str, node: Node) -> str:
        match kind:
            case "object":
                return f'"{{" {self._members(node)} "}}"'
            case "array":
                return f'"[" {self._elements(node)} "]"'
            case "string":
                return self._string(node)
            case "integer" | "number":
                return self._number(node, DECIMALS if kind == "number" else 0)
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
        raise Invalid(f'"{kind[:40]}" is not a JSON type')

    def _members(self, node: Node) -> str:
        other = True if node.additional_properties is None else node.additional_properties
        known = node.properties or {}
        listed = {name: known[name] for name in known if known[name] is not False}
        listed |= {name: known.get(name, other) for name in node.required}
        if not listed and (node.additional_properties or (node.properties is None and other)):
            key = self.value(_both({"type": "string"}, node.property_names))
            return self._list([], f'{key} ": " {self.value(other)}', 0, None)
        # From the last property back: what may come first, and what may come after a comma.
        first = later = EMPTY
        for name, schema in reversed(listed.items()):
            member = f"{literal(dump(name) + ': ')} {self.value(schema)} {later}"
            if name in node.required:
                first = self._grammar.rule(member)
                later = f"{COMMA} {first}"
            else:
                member = self._grammar.rule(member)
                first = self._grammar.either([member, first])
                later = self._grammar.either([f"{COMMA} {member}", later])
        return first

    def _elements(self, node: Node) -> str:
        head = [self.value(schema) for schema in node.prefix_items[: node.max_items]]
        least = max(node.min_items - len(head), 0)
        most = None if node.max_items is None else node.max_items - len(head)
        if node.items is False:
            return self._list(head, EMPTY, least, 0)
        return self._list(head, self.value(node.items), least, most)

    def _list(self, head: list[str], item: str, least: int, most: int | None) -> str:
        """All of `head` and then some items, with commas between."""
        if head or most == 0:
            rest = self._grammar.repeat(f"{COMMA} {item}", least, most, EMPTY)
            return f"{f' {COMMA} '.join(head)} {rest}"
        some = self._list([item], item, max(least - 1, 0), None if most is None else most - 1)
        return some if least else f"({some})?"

    def _string(self, node: Node) -> str:
        least, most = node.min_length, node.max_length
        if most is not None and most > MAX_REPEATS:
            # Counting that far costs too much, and cutting a long text short would be worse.
            most = None
        if pattern := node.pattern or FORMATS.get(node.format):
            return self._grammar.shared(
                (pattern, least, most),
                lambda: patterns.translate(pattern, least, most, self._grammar),
            )
        return f"{QUOTE} {self._grammar.repeat(CHARACTER, least, most, QUOTE, scans=1)}"

    def _number(self, node: Node, places: int) -> str:
        def scaled(bound: float) -> Fraction:
            if not math.isfinite(bound):
                raise Invalid("a bound in it is not finite")
            return Fraction(str(bound)) * Fraction(10) ** places

        high: int = 10 ** (MAX_DIGITS + places) - 1
        low = -high
        if node.minimum is not None:
            low = max(low, math.ceil(scaled(node.minimum)))
        if node.exclusive_minimum is not None:
            low = max(low, math.floor(scaled(node.exclusive_minimum)) + 1)
        if node.maximum is not None:
            high = min(high, math.floor(scaled(node.maximum)))
        if node.exclusive_maximum is not None:
            high = min(high, math.ceil(scaled(node.exclusive_maximum)) - 1)
        return self._grammar.either(numerals.between(low, high, places))


def _keywords(schema: Schema) -> dict[str, Any]:
    """A schema without its annotations."""
    if schema is False:
        raise Invalid("no value can satisfy it")
    fields = {} if schema is True else schema
    if lacking := sorted(k for k in UNSUPPORTED & fields.keys() if fields[k] is not False):
        raise Invalid(f'it uses "{lacking[0]}"')
    return {keyword: value for keyword, value in fields.items() if keyword in KEYWORDS}


def _both(one: Schema, other: Schema) -> dict[str, Any]:
    """The schema that two make together, where that is plain to see."""
    merged = _keywords(one)
    for keyword, value in _keywords(other).items():
        known = merged.setdefault(keyword, value)
        if known == value:
            continue
        if keyword == "required":
            merged[keyword] = convert(known, list[str]) + convert(value, list[str])
        elif keyword == "properties":
            ours, theirs = (convert(side, dict[str, Schema]) for side in (known, value))
            shared = {name: _both(ours[name], theirs[name]) for name in ours.keys() & theirs}
            merged[keyword] = ours | theirs | shared
        else:
            raise Invalid(f'it combines two different values of "{keyword}"')
    return merged
