"""Refusals and number ranges. What the grammars allow is tried on the model, in test_worker."""

import re
from decimal import Decimal
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine import numerals
from hkos_fastpath.inference.engine.ebnf import Grammar
from hkos_fastpath.inference.engine.schemas import translate


def nested(depth: int, width: int) -> dict[str, Any]:
    schema: dict[str, Any] = {"const": 1}
    for _ in range(depth):
        schema = {"anyOf": [schema] * width}
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "not a JSON type"),
        ({"type": "object", "required": "a"}, "required"),
        ({"enum": []}, "no value"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value"),
        ({"type": "number", "maximum": float("nan")}, "not finite"),
        ({"properties": {"a": False}, "required": ["a"]}, "no value"),
        ({"type": "array", "minItems": 3, "maxItems": 2}, "above its maximum"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "above its maximum"),
        ({"type": "array", "minItems": 10**9}, "above 128"),
        ({"$ref": "#"}, "only to itself"),
        ({"$ref": "#/$defs/absent"}, "names no part"),
        ({"$ref": "other.json"}, "names no part"),
        ({"not": {"type": "null"}}, '"not"'),
        ({"allOf": [{"type": "null"}, {"type": "string"}]}, "different values"),
        ({"type": "string", "pattern": "("}, "malformed"),
        ({"type": "string", "pattern": r"(a)\1"}, "groupref"),
        ({"type": "string", "pattern": r"[\x00-\x08]"}, "printable"),
        ({"type": "string", "pattern": "a{6}", "maxLength": 5}, "no value"),
        ({"type": "string", "pattern": "a" * 1001}, "too large"),
        ({"type": "string", "pattern": "((.{99}){99}){99}"}, "too large"),
        ({"type": "string", "pattern": "[ab]*a[ab]{20}"}, "too large"),
        ({"type": "string", "pattern": "(){999999999}"}, "too large"),
        ({"anyOf": [{"items": {"const": n}, "maxItems": 99} for n in range(99)]}, "too large"),
        ({"enum": list(range(20_000))}, "too large"),
        (nested(900, 1), "too deeply"),
        (nested(40, 2), "parts"),
    ],
)
def test_a_schema_is_refused_with_its_cause(schema: dict[str, Any], cause: str) -> None:
    with pytest.raises(Invalid, match=f"cannot follow it: .*{cause}"):
        translate(schema, Grammar(), "it")


@given(st.integers(-1200, 1200), st.integers(-1200, 1200), st.integers(0, 3))
def test_numerals_spell_exactly_their_range(low: int, high: int, places: int) -> None:
    notation = "|".join(numerals.between(low, high, places))
    rule = re.compile(re.sub('[" ]', "", notation).replace(".", r"\."))
    for units in range(-1300, 1300):
        number = Decimal(units).scaleb(-places)
        for text in (f"{number:f}", f"{number.normalize():f}"):
            assert bool(rule.fullmatch(text)) == (low <= units <= high), text
    assert not rule.fullmatch("01")
