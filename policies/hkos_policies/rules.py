"""Checks a CEL rule, and rewrites it so that every number in it is a double.

CEL keeps integers and doubles apart: `args.amount * 0.3` fails on 5, and `args.amount / 2` drops
the half. The core gives a rule only doubles, so its literals and sizes must be doubles too.
"""

import re
import sys
from collections.abc import Iterator
from itertools import accumulate
from types import ModuleType

from hkos_policies.problems import ConfigError, unknown

MAX_TOKENS = 500
MAX_NESTING = 16
"""The evaluator recurses without a guard, so a deeper rule could crash the core."""

MACROS = {"all", "exists", "exists_one"}
"""Not `map` or `filter`: they take quadratic time, and an agent chooses the list's length."""
FUNCTIONS = {
    *("has", "size", "double", "string", "timestamp", "duration"),
    *("contains", "startsWith", "endsWith", "matches", *MACROS),
}

_TOKEN = re.compile(
    r'[rR]?""".*?"""|' + r"[rR]?'''.*?'''|"
    r"""[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//[^\n]*"""
    r"|[A-Za-z_]\w*|0[xX]\w+|\d*\.?\d+(?:[eE][-+]?\d+)?|[<>=!]=|&&|\|\||\S",
    re.DOTALL,
)


def prepare(written: float | str) -> str:
    if not isinstance(written, str):
        if not 0 <= written <= 1e12:
            raise ConfigError(f"{written} is not a price from 0 to 10^12")
        return repr(float(written))
    tokens = [token for token in _TOKEN.findall(written) if not token.startswith("//")]
    depths = accumulate((token in "([{") - (token in ")]}") for token in tokens)
    if len(tokens) > MAX_TOKENS or max(depths, default=0) > MAX_NESTING:
        raise ConfigError(f"a rule may have {MAX_TOKENS} tokens, nested {MAX_NESTING} deep")
    variables = _variables(written)
    rewritten = " ".join(_rewrite(tokens))
    known = {"args"} | {tokens[n + 2] for n, token in enumerate(tokens[:-2]) if token in MACROS}
    if strangers := sorted(set(variables) - known):
        raise unknown("name", strangers[0], [*known, "true", "false"])
    _variables(rewritten)
    return rewritten


def _variables(rule: str) -> list[str]:
    sys.modules.setdefault("cel.cli", ModuleType("cel.cli"))  # It would import 30 MB more.
    import cel

    try:
        return cel.compile(rule).variables()
    except ValueError as error:
        raise ConfigError(f"not a CEL expression: {error}") from None


def _rewrite(tokens: list[str]) -> Iterator[str]:
    indexing = [False]
    """For each open square bracket, whether it is an index and not a list."""
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        called = after == "(" and token.isidentifier() and token != "in"
        if token == "[":
            indexing.append(before != "in" and (before.isidentifier() or before in (")", "]")))
        elif token == "]":
            indexing.pop()
        elif token == "%":
            raise ConfigError("numbers in a rule are doubles, which have no %")
        elif called and token not in FUNCTIONS:
            raise unknown("function", token, FUNCTIONS)
        elif (called and token == "size") or (token.isdigit() and int(token) < 2**53):
            if not indexing[-1]:
                token = "length" if called else f"{token}.0"
            elif (before, after) != ("[", "]"):
                raise ConfigError("numbers in a rule are doubles, so an index cannot be computed")
        yield token
