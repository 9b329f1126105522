"""A tool's rules, applied to the arguments of one call. No I/O."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

from hkos.abi.errors import Denied, Refusal
from hkos.abi.policy import SCALE, ToolRule

# The evaluator would import its own command line, and with it 30 MB of other packages.
sys.modules.setdefault("cel.cli", ModuleType("cel.cli"))
import cel  # noqa: E402

MAX_PRICE = 1e12

_compile = cache(cel.compile)


def price(
    tool: str, rule: ToolRule, args: dict[str, Any], *, lenient: bool = False
) -> tuple[int, list[str]] | Refusal:
    """The risk of this call, in millionths, and why it needs an operator's word, if it does.

    Anything unexpected is a refusal. So is `deny_if`, unless `lenient`.
    """
    scope = {"args": _doubles(args), "length": lambda sized: float(len(sized))}
    concerns = ["unpriced"] if rule.irreversible and rule.risk is None else []
    try:
        for name, test in (("deny_if", rule.deny_if), ("approve_if", rule.approve_if)):
            if test and _compile(test).execute(scope) is not False:
                concerns.append(name)
                if name == "deny_if" and not lenient:
                    return Denied.because(f"{tool} refused by its rule deny_if; see [tools.{tool}]")
        risk = _compile(rule.risk).execute(scope) if rule.risk else 0
    except Exception as error:  # noqa: BLE001 - it raises many kinds, and all must fail closed
        return Denied.because(f"the rules of {tool} cannot judge these arguments: {error!r:.200}")
    if type(risk) not in (int, float) or not 0 <= risk <= MAX_PRICE:
        return Denied.because(f"{tool} is priced at {risk!r:.40}, not a number from 0 to 10^12")
    # However small a risk is, it is never free.
    return int(max(round(risk * SCALE), risk > 0)), concerns


def _doubles(value: Any) -> Any:
    """So that 5 and 5.0 mean the same. An integer that a double would round is left whole."""
    if type(value) is dict:
        return {name: _doubles(inner) for name, inner in value.items()}
    if type(value) is list:
        return [_doubles(inner) for inner in value]
    return float(value) if type(value) is int and abs(value) < 2**53 else value
