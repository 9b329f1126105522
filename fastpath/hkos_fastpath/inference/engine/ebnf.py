"""Grammars in the notation of XGrammar, with a bound on what they cost to compile.

The pipeline compiles a grammar in the middle of a step, while every other request waits, and one
that it rejects breaks it for good. So no caller's text reaches it except as a quoted literal.
"""

from collections.abc import Callable, Hashable, Iterable

from hkos.abi.errors import Invalid

MAX_BYTES = 64 << 10
MAX_SCANS = 300
MAX_REPEATS = 128
QUOTE = r'"\""'


class Grammar:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._rules: list[str] = []
        self._size_bytes = self._scans = self._declared = 0

    def rule(self, body: str, scans: int = 0) -> str:
        """The name of a rule with this body, of which equal bodies share one."""
        return self.shared(body, lambda: body, scans)

    def shared(self, key: Hashable, body: Callable[[], str], scans: int = 0) -> str:
        """The name of the one rule for `key`, whose body may refer to it again."""
        if key not in self._names:
            self._names[key] = name = self.declare()
            self.define(name, body(), scans)
        return self._names[key]

    def either(self, options: Iterable[str]) -> str:
        if not (distinct := list(dict.fromkeys(options))):
            raise Invalid("no value can satisfy it")
        return self.rule(" | ".join(distinct))

    def repeat(self, item: str, least: int, most: int | None, end: str, scans: int = 0) -> str:
        """Some items and then `end`, as a chain of rules that other counts of the item share.

        The notation has counts of its own, but they hide their cost and match far more slowly.
        """
        if most is not None and least > most:
            raise Invalid("a minimum in it is above its maximum")
        if least > MAX_REPEATS:
            raise Invalid(f"a minimum length in it is above {MAX_REPEATS}")
        rest = end
        if most is None:
            rest = self.rule(f"({item})* {end}", scans)
        for _ in range(min(most or 0, MAX_REPEATS) - least):
            rest = self.rule(f"{end} | {item} {rest}", scans)
        for _ in range(least):
            rest = self.rule(f"{item} {rest}", scans)
        return rest

    def declare(self) -> str:
        """A name to define later, so that rules can refer to one another."""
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
