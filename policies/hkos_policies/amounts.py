"""Budgets and durations, as people write them."""

import re
from decimal import Decimal

from hkos.abi.policy import SCALE, Limit, Unit
from hkos_policies.problems import ConfigError
from hkos_policies.schema import Amount

WINDOWS_S = {"hour": 3600, "day": 86_400}
DURATIONS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}

_NUMBER = r"\s*([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?)\s*"


def limit(written: Amount, unit: Unit) -> Limit:
    if written is None:
        return Limit()
    found = re.fullmatch(rf"{_NUMBER}(?:/\s*(hour|day)\s*)?", _text(written))
    if not found or Decimal(found[1]) > 10**12:
        raise ConfigError(
            f'{written!r} is no budget; write a total from 0 to 10^12, such as 1000, or "1000/hour"'
            ' or "1000/day"'
        )
    if unit == "tokens" and isinstance(written, str) and "." in written:
        raise ConfigError(f"{written!r} has a point in it; write tokens as plain digits")
    amount = int(Decimal(found[1]) * (SCALE if unit == "risk" else 1))
    return Limit(amount, WINDOWS_S[found[2]] * 10**9 if found[2] else None)


def duration_ns(written: float | str | None) -> int | None:
    if written is None:
        return None
    found = re.fullmatch(rf"{_NUMBER}([smhd]?)\s*", _text(written))
    if not found or not 0 < (seconds := Decimal(found[1]) * DURATIONS_S[found[2]]) <= 10**9:
        raise ConfigError(
            f'{written!r} is no duration; write seconds, or "90s", "10m", "2h" or "30d"'
        )
    return int(seconds * 10**9)


def _text(written: float | str) -> str:
    return written.lower() if isinstance(written, str) else f"{Decimal(repr(written)):f}"
