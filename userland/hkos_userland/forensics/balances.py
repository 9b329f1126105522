"""Budgets, in the units that the operator wrote them in."""

from msgspec import Struct

from hkos.abi.policy import SCALE, Limits, Unit
from hkos_tcb.budgets import Budgets

WINDOWS = {None: "total", 3600 * 10**9: "hour", 86_400 * 10**9: "day"}


class Balance(Struct, frozen=True):
    level: str
    unit: Unit
    limit: float | None
    per: str
    granted: float
    spent: float
    reserved: float
    left: float | None


def balances(budgets: Budgets, limits: Limits, now_ns: int) -> list[Balance]:
    scale, found = SCALE if budgets.unit == "risk" else 1, []
    for level, limit in limits.items():
        account, bounded = budgets.accounts[level], limit.amount is not None
        found.append(
            Balance(
                level,
                budgets.unit,
                limit=None if limit.amount is None else limit.amount / scale,
                per=WINDOWS[limit.window_ns],
                granted=budgets.grants[level].used(limit, now_ns) / scale,
                spent=(account.used(limit, now_ns) - account.reserved) / scale,
                reserved=account.reserved / scale,
                left=budgets.left(level, limit, now_ns) / scale if bounded else None,
            )
        )
    return found
