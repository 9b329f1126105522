"""Checks a CEL rule, and rewrites it so that every number in it is a double.

CEL keeps integers and doubles apart: `args.amount * 0.3` fails on 5, and `args.amount / 2` drops
the half. The core gives a rule only doubles, so its literals and sizes must be doubles too.
"""

import re
import sys
from itertools import accumulate
from types import ModuleType

from hkos_policies.problems import ConfigError, unknown

MAX_TOKENS = 500
MAX_NESTING = 16
"""The evaluator recurses without a guard, so a deeper rule could crash the core."""

MACROS = {"all", "exists", "exists_one", "map", "filter"}
FUNCTIONS = {
    *("has", "size", "double", "string", "timestamp", "duration"),
    *("contains", "startsWith", "endsWith", "matches", *MACROS),
}

_TOKEN = re.compile(
    r"""[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//.*"""
    r"|[A-Za-z_]\w*|0[xX]\w+|\d*\.?\d+(?:[eE][-+]?\d+)?|[<>=!]=|&&|\|\||\S"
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
    known = {"args"} | {tokens[n + 2] for n, token in enumerate(tokens[:-2]) if token in MACROS}
    if strangers := sorted(set(variables) - known):
        raise unknown("name", strangers[0], [*known, "true", "false"])
    padded = ["", "", *tokens, ""]
    return " ".join(_rewrite(*padded[n : n + 4]) for n in range(len(tokens)))


def _variables(rule: str) -> list[str]:
    sys.modules.setdefault("cel.cli", ModuleType("cel.cli"))  # It would import 30 MB more.
    import cel

    try:
        return cel.compile(rule).variables()
    except ValueError as error:
        raise ConfigError(f"not a CEL expression: {error}") from None


def _rewrite(earlier: str, before: str, token: str, after: str) -> str:
    if token == "%":
        raise ConfigError("numbers in a rule are doubles, which have no %")
    if after == "(" and token.isidentifier() and token != "in":
        if token not in FUNCTIONS:
            raise unknown("function", token, FUNCTIONS)
        return "length" if token == "size" else token
    is_index = (
        before == "[" and earlier != "in" and (earlier.isidentifier() or earlier in (")", "]"))
    )
    return f"{token}.0" if token.isdigit() and int(token) < 2**53 and not is_index else token
