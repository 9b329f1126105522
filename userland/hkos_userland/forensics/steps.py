"""The facts behind a verdict. They are for people: nothing is decided from them."""

from typing import Any

from msgspec import Struct

from hkos.abi.errors import Refusal
from hkos.abi.policy import SCALE, ToolRule, closest
from hkos.abi.tasks import Rights, Task
from hkos_tcb.pricing import price
from hkos_userland.forensics.balances import Balance, balances
from hkos_userland.forensics.state import State


class Rule(Struct, frozen=True):
    name: str
    text: str
    holds: bool | None
    """None if it cannot judge these arguments."""


class Steps(Struct, frozen=True):
    right: str | None
    """The grant that covers the tool."""
    table: str | None
    irreversible: bool
    rules: list[Rule]
    risk: str | None
    price: float | None
    budgets: list[Balance]


def steps(state: State, task: Task, tool: str, args: Any, now_ns: int) -> Steps:
    tables = state.admission.policy.tools
    table = closest({name: name for name in tables}, tool)
    rule = tables[table] if table else ToolRule(irreversible=True)

    def holds(test: str) -> bool | None:
        quote = price(tool, ToolRule(False, approve_if=test), args)
        return None if isinstance(quote, Refusal) else bool(quote[1])

    tests = {"deny_if": rule.deny_if, "approve_if": rule.approve_if}
    quote = price(tool, ToolRule(True, rule.risk), args)
    held = Rights(task.capabilities).find("call", tool)
    return Steps(
        right=held.resource if held else None,
        table=table,
        irreversible=rule.irreversible,
        rules=[Rule(name, test, holds(test)) for name, test in tests.items() if test],
        risk=rule.risk,
        price=None if rule.risk is None or isinstance(quote, Refusal) else quote[0] / SCALE,
        budgets=balances(state.admission.risk, task.limits["risk"], now_ns),
    )
