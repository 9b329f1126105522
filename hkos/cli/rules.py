"""A tool's rules, as they bore on one call."""

import re

from hkos.cli.output import number
from hkos_userland.forensics.steps import Steps


def rule_fields(facts: Steps) -> list[tuple[str, str]]:
    truth = {True: "true", False: "false", None: "FAILS on these arguments"}
    table = f"[tools.{facts.table}]" if facts.table else "none"
    fields = [
        ("table", f"{table}; {'irreversible' if facts.irreversible else 'not charged'}"),
        *((rule.name, f"{_tidy(rule.text)} -> {truth[rule.holds]}") for rule in facts.rules),
    ]
    if facts.irreversible:
        price = "no price for these arguments" if facts.price is None else number(facts.price)
        fields.append(("price", f"{_tidy(facts.risk)} -> {price}" if facts.risk else "none set"))
        for each in facts.budgets:
            left = "no limit" if each.left is None else f"{number(each.left)} left"
            fields.append(("budget", f"{each.level} has {left}"))
    return fields


def _tidy(rule: str) -> str:
    """The core holds a rule as tokens with a space between each two."""
    strings = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    return re.sub(rf"{strings}|(?<=[.(\[!]) | (?=[.,)\]])|(?<=\w) (?=\()", r"\1", rule)
