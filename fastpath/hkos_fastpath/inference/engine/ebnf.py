"""Grammars in the notation of XGrammar, with a bound on what they cost to compile.

The pipeline compiles a grammar in the middle of a step, while every other request waits, and one
that it rejects breaks it for good. So no caller's text reaches it except as a quoted literal.
"""

from collections.abc import Iterable

from hkos.abi.errors import Invalid

MAX_BYTES = 64 << 10
MAX_SCANS = 300
MAX_REPEATS = 128
"""Past this count, the matcher slows by a hundred times."""


class Grammar:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._rules: list[str] = []
        self._size_bytes = self._scans = self._declared = 0

    def rule(self, body: str, scans: int = 0) -> str:
        """The name of a rule with this body, of which equal bodies share one."""
        if body not in self._names:
            self._names[body] = name = self.declare()
            self.define(name, body, scans)
        return self._names[body]

    def either(self, options: Iterable[str]) -> str:
        if not (distinct := list(dict.fromkeys(options))):
            raise Invalid("no value can satisfy it")
        return self.rule(" | ".join(distinct))

    def declare(self) -> str:
        """A name to define later, so that a rule can refer to itself."""
        self._declared += 1
        return f"r{self._declared}"

    def define(self, name: str, body: str, scans: int = 0) -> None:
        """`scans` counts the places in `body` that most tokens fit: each walks the vocabulary."""
        self._rules.append(f"{name} ::= {body}")
        self._size_bytes += len(self._rules[-1])
        self._scans += scans
        if self._size_bytes > MAX_BYTES or self._scans > MAX_SCANS:
            raise Invalid("it is too large; use fewer tools, values, patterns or length limits")

    def text(self, root: str) -> str:
        return "\n".join([f"root ::= {root}", *self._rules])


def literal(text: str) -> str:
    return '"' + "".join(c if c >= " " and c not in '"\\\x7f' else escape(c) for c in text) + '"'


def escape(character: str) -> str:
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def repeat(item: str, least: int, most: int | None) -> str:
    if most is not None and least > most:
        raise Invalid("a minimum in it is above its maximum")
    if least > MAX_REPEATS:
        raise Invalid(f"a minimum length in it is above {MAX_REPEATS}")
    if most == 0:
        return '""'
    return f"({item}){{{least},{'' if most is None else min(most, MAX_REPEATS)}}}"
