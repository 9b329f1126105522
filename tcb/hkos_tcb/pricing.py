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


def price(tool: str, rule: ToolRule, args: dict[str, Any]) -> int | Refusal:
    """The risk of this call, in millionths. Anything unexpected is a refusal."""
    scope = {"args": _doubles(args), "length": lambda sized: float(len(sized))}
    try:
        denied = _compile(rule.deny_if or "false").execute(scope)
        risk = 0.0 if denied else _compile(rule.risk or "0.0").execute(scope)
    except Exception as error:  # noqa: BLE001 - it raises many kinds, and all must fail closed
        return Denied.because(f"the rules of {tool} cannot judge these arguments: {error!r:.200}")
    if denied is not False:
        return Denied.because(f"{tool} refused by its rule deny_if; see [tools.{tool}]")
    if rule.irreversible and rule.risk is None:
        return Denied.because(
            f"{tool} is irreversible and has no price; set risk or effect in [tools.{tool}]"
        )
    if type(risk) not in (int, float) or not 0 <= risk <= MAX_PRICE:
        return Denied.because(f"{tool} is priced at {risk!r:.40}, not a number from 0 to 10^12")
    # However small a risk is, it is never free.
    return int(max(round(risk * SCALE), risk > 0))


def _doubles(value: Any) -> Any:
    """So that 5 and 5.0 mean the same. An integer that a double would round is left whole."""
    if type(value) is dict:
        return {name: _doubles(inner) for name, inner in value.items()}
    if type(value) is list:
        return [_doubles(inner) for inner in value]
    return float(value) if type(value) is int and abs(value) < 2**53 else value
