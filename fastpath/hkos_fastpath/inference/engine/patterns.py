"""Grammars for JSON strings that must match a regular expression.

The expression becomes a deterministic automaton, with a rule for each state. Passed on as it
stands, an ambiguous one such as `(.{0,17}){0,17}` would hold the pipeline for minutes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, pairwise
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine.ebnf import QUOTE, Grammar, escape, literal
from hkos_fastpath.inference.engine.transcript import dump

MAX_PATTERN_CHARS = 1000
MAX_NODES = 1000
MAX_STATES = 500
MAX_STEPS = 2_000_000
ESCAPED = frozenset([*range(0x20), *b'"\\'])
PLAIN = [code for code in range(0x7F) if code not in ESCAPED]
"""What `.` and classes offer of ASCII. Fewer choices than the pattern allows are still valid."""
CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
MATCHED = 0

State = tuple[frozenset[int], int]
"""The nodes that are active, and the length so far, where that still matters."""


def translate(pattern: str, least: int, most: int | None, grammar: Grammar) -> str:
    """Add the rules for whole matches of `least` to `most` characters, quotes and all."""
    automaton = _Automaton(pattern)
    start = automaton.start, 0
    moves: dict[State, dict[State, list[range]]] = {}
    pending = [start]
    while pending:
        if (state := pending.pop()) not in moves:
            nodes, length = state
            length = min(length + 1, least) if most is None else length + 1
            fits = most is None or length <= most
            moves[state] = {(to, length): on for to, on in automaton.moves(nodes).items() if fits}
            pending += moves[state]
            _limit(len(moves), MAX_STATES)
    final = {(nodes, length) for nodes, length in moves if MATCHED in nodes and length >= least}
    # The model must never be led to a state from which the string cannot end.
    live = set(final)
    while more := {s for s, onward in moves.items() if s not in live and live & onward.keys()}:
        live |= more
    if start not in live:
        raise Invalid("no value can satisfy it")
    names = {state: grammar.declare() for state in moves if state in live}
    for state, name in names.items():
        onward = {names[to]: spans for to, spans in moves[state].items() if to in live}
        options = [f"{text} {to}" for to, spans in onward.items() for text in _spell(spans)]
        is_wide = sum(len(span) for spans in onward.values() for span in spans) > 20
        grammar.define(name, " | ".join(options + [QUOTE] * (state in final)), int(is_wide))
    return f"{QUOTE} {names[start]}"


class _Automaton:
    """Thompson's construction, built from the end of the pattern back."""

    def __init__(self, pattern: str) -> None:
        _limit(len(pattern), MAX_PATTERN_CHARS)
        try:
            parsed = _parser.parse(pattern)
        except (re.error, OverflowError) as fault:
            raise Invalid(f"a pattern in it is malformed: {fault}") from None
        # A node either reads one character of its spans, or has none and reads nothing.
        self._nodes: list[tuple[list[range], list[int]]] = [([], [])]
        self._steps = 0
        self.start = self._reach([self._sequence(parsed, MATCHED)])

    def moves(self, nodes: frozenset[int]) -> dict[frozenset[int], list[range]]:
        readers: dict[range, list[int]] = defaultdict(list)
        for node in nodes:
            spans, onward = self._nodes[node]
            for span in spans:
                readers[span] += onward
        edges = sorted({edge for span in readers for edge in (span.start, span.stop)})
        self._steps += len(edges) * (len(readers) + len(nodes))
        _limit(self._steps, MAX_STEPS)
        moves = defaultdict(list)
        for low, high in pairwise(edges):
            if after := [
                node for span, onward in readers.items() if low in span for node in onward
            ]:
                moves[self._reach(after)].append(range(low, high))
        return moves

    def _reach(self, pending: list[int]) -> frozenset[int]:
        seen = set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                spans, onward = self._nodes[node]
                pending += [] if spans else onward
        return frozenset(node for node in seen if node == MATCHED or self._nodes[node][0])

    def _add(self, spans: list[range], onward: list[int]) -> int:
        self._nodes.append((spans, onward))
        _limit(len(self._nodes), MAX_NODES)
        return len(self._nodes) - 1

    def _sequence(self, items: Any, then: int) -> int:
        for kind, value in reversed(items):
            then = self._item(kind.name, value, then)
        # An empty sequence takes a node too, so that no repetition is free.
        return then if items else self._add([], [then])

    def _item(self, kind: str, value: Any, then: int) -> int:
        match kind:
            case "LITERAL" if not 0xD800 <= value <= 0xDFFF:
                return self._add([range(value, value + 1)], [then])
            case "ANY":
                return self._add(_class([("NEGATE", None)]), [then])
            case "NOT_LITERAL":
                return self._add(_class([("NEGATE", None), ("LITERAL", value)]), [then])
            case "IN":
                return self._add(_class([(k.name, detail) for k, detail in value]), [then])
            case "AT" if value.name.startswith(("AT_BEGINNING", "AT_END")):
                return self._add([], [then])
            case "SUBPATTERN":
                return self._sequence(value[-1], then)
            case "BRANCH":
                return self._add([], [self._sequence(option, then) for option in value[1]])
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(*value, then=then)
        raise Invalid(f"a pattern in it uses {kind.lower()}, which the embedded engine lacks")

    def _repeat(self, least: int, most: int, body: Any, *, then: int) -> int:
        first = self._add([], onward := [then])
        if most == _parser.MAXREPEAT:
            onward.append(self._sequence(body, first))
        else:
            for _ in range(most - least):
                first = self._add([], [self._sequence(body, first), then])
        for _ in range(least):
            first = self._sequence(body, first)
        return first


def _class(members: list[tuple[str, Any]]) -> list[range]:
    spans: list[range] = []
    for kind, value in members:
        if kind == "CATEGORY":
            test = re.compile(CATEGORIES[value.name.rpartition("_")[2]]).match
            spans += _runs(c for c in PLAIN if bool(test(chr(c))) != ("_NOT_" in value.name))
        elif kind != "NEGATE":
            low, high = value if kind == "RANGE" else (value, value)
            spans.append(range(low, high + 1))
    negated = members[0][0] == "NEGATE"
    offered = _runs(code for code in PLAIN if any(code in span for span in spans) != negated)
    if not negated:
        offered += [span for span in spans if span.start > 0x7F and span.stop <= 0xD800]
        offered += [span for span in spans if len(span) == 1 and span.start in ESCAPED]
    if not offered:
        raise Invalid("a pattern in it has a class with no printable character")
    return offered


def _runs(codes: Iterable[int]) -> list[range]:
    runs = ([c for _, c in run] for _, run in groupby(enumerate(codes), lambda at: at[1] - at[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def _spell(spans: list[range]) -> list[str]:
    """The ways to write one of these characters inside a JSON string."""
    escaped = [literal(dump(chr(span.start))[1:-1]) for span in spans if span.start in ESCAPED]
    plain = [f"{escape(chr(s[0]))}-{escape(chr(s[-1]))}" for s in spans if s.start not in ESCAPED]
    return escaped + [f"[{''.join(plain)}]"] * bool(plain)


def _limit(size: int, most: int) -> None:
    if size > most:
        raise Invalid("a pattern in it is too large")
