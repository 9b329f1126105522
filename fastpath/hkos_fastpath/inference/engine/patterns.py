"""Grammars for the inside of a JSON string that must match a regular expression."""

import re
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine.ebnf import MAX_REPEATS, escape, literal, repeat
from hkos_fastpath.inference.engine.transcript import dump

MAX_PATTERN_CHARS = 1000
PLAIN = frozenset(range(0x20, 0x7F)) - set(b'"\\')
"""What `.` and negated classes offer. Fewer choices than the pattern allows are still valid."""
CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}


def translate(pattern: str, least: int, most: int | None) -> tuple[str, int]:
    """An expression for whole matches of `least` to `most` characters, and its cost in scans."""
    if len(pattern) > MAX_PATTERN_CHARS:
        raise Invalid(f"a pattern in it is longer than {MAX_PATTERN_CHARS} characters")
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError) as fault:
        raise Invalid(f"a pattern in it is malformed: {fault}") from None
    shortest, longest = parsed.getwidth()
    if shortest < least or (most is not None and longest > most):
        raise Invalid("a pattern in it needs its length limits written in, as in [a-z]{1,20}")
    return _sequence(parsed)


def _sequence(items: Any) -> tuple[str, int]:
    parts = [_item(kind.name, value) for kind, value in items]
    return " ".join(text for text, _ in parts) or '""', sum(scans for _, scans in parts)


def _item(kind: str, value: Any) -> tuple[str, int]:
    match kind:
        case "LITERAL" if not 0xD800 <= value <= 0xDFFF:
            return literal(dump(chr(value))[1:-1]), 0
        case "ANY":
            return _class([("NEGATE", None)])
        case "NOT_LITERAL":
            return _class([("NEGATE", None), ("LITERAL", value)])
        case "IN":
            return _class([(member.name, detail) for member, detail in value])
        case "AT" if value.name.startswith(("AT_BEGINNING", "AT_END")):
            return '""', 0
        case "SUBPATTERN":
            return _sequence(value[-1])
        case "BRANCH":
            options = [_sequence(option) for option in value[1]]
            return f"({' | '.join(text for text, _ in options)})", sum(n for _, n in options)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = value
            text, scans = _sequence(body)
            endless = most == _parser.MAXREPEAT
            # A loop keeps every earlier place open, so it costs far more than one.
            copies = least + 8 if endless else min(most, MAX_REPEATS)
            return repeat(text, least, None if endless else most), max(scans, 1) * copies
    raise Invalid(f"a pattern in it uses {kind.lower()}, which the embedded engine lacks")


def _class(members: list[tuple[str, Any]]) -> tuple[str, int]:
    spans: list[tuple[int, int]] = []
    for kind, value in members:
        if kind == "CATEGORY":
            test = re.compile(CATEGORIES[value.name.rpartition("_")[2]])
            spans += [(c, c) for c in PLAIN if bool(test.match(chr(c))) != ("_NOT_" in value.name)]
        elif kind != "NEGATE":
            spans.append(value if kind == "RANGE" else (value, value))
    negated = members[0][0] == "NEGATE"
    plain = [c for c in sorted(PLAIN) if any(low <= c <= high for low, high in spans) != negated]
    runs = [[c for _, c in run] for _, run in groupby(enumerate(plain), lambda at: at[1] - at[0])]
    offered = [(run[0], run[-1]) for run in runs]
    if not negated:
        offered += [(low, high) for low, high in spans if 0x7F < low <= high < 0xD800]
    if not offered:
        raise Invalid("a pattern in it has a class with no printable character")
    return f"[{''.join(f'{escape(chr(low))}-{escape(chr(high))}' for low, high in offered)}]", 1
