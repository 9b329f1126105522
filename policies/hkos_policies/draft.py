"""Narrows a configuration to what its agents were seen to use."""

import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

from hkos.abi.policy import SCALE, Unit, closest, covers, show
from hkos_policies import amounts, policy, writer
from hkos_policies.loader import SECTIONS
from hkos_policies.schema import Config

HEADROOM = 2
LEAST_TOKENS = 100_000
"""A call reserves its whole token limit, however little of it is used."""

HEAD = [
    "A draft from the log. Read it, and keep it beside the file that it was made from.",
    f"Budgets are {HEADROOM} times the busiest day, and at least {LEAST_TOKENS} tokens.",
]
STUB = [
    "Used, but never declared. With no risk, every call waits for approval.",
    'Give it a risk, or effect = "read" if it changes nothing.',
]


class Usage(Protocol):
    tools: set[str]
    models: set[str]

    def busiest_day(self, unit: Unit) -> int: ...


def draft(source: str, config: Config, usage: Mapping[str, Usage]) -> str:
    """`source`, the text of `config`, with each agent in `usage` narrowed."""
    document = tomllib.loads(source)
    comments: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, used in usage.items():
        table, remarks = document["agents"][name], comments["agents", name]
        table["tools"] = _tools(config, name, used, remarks)
        table["models"] = sorted(used.models & policy.models(config).keys())
        _budgets(table, used, remarks)
        if table.pop("observe", False):
            remarks.append("It was in observe mode. This draft enforces.")
        for tool in table["tools"]:
            if not (closest(config.tools, tool) or policy.kernel_runs(config, tool)):
                document.setdefault("tools", {})[tool] = {"effect": "irreversible"}
                comments["tools", tool] = STUB
    blocks = [writer.table((), {"packs": config.packs} if config.packs else {}, HEAD)]
    blocks.append(writer.table(("kernel",), document.get("kernel", {}), []))
    for section in SECTIONS:
        for name, table in document.get(section, {}).items():
            blocks.append(writer.table((section, name), table, comments[section, name]))
    return "\n\n".join(blocks)


def _tools(config: Config, agent: str, used: Usage, remarks: list[str]) -> list[str]:
    # A model chose these names. One that ended in `*` would be a grant of many.
    tools = sorted(name for name in used.tools if re.fullmatch(r"[\w-]{1,128}", name, re.ASCII))
    remarks += [f"Left out, as no tool's name: {odd!r}" for odd in sorted(used.tools - {*tools})]
    granted = config.agents[agent].tools
    if new := [name for name in tools if not any(covers(held, name) for held in granted)]:
        remarks.append(f"Used, but NOT GRANTED at present: {', '.join(new)}")
    return tools


def _budgets(table: dict[str, Any], used: Usage, remarks: list[str]) -> None:
    risk, tokens = used.busiest_day("risk"), used.busiest_day("tokens")
    remarks.append(f"Its busiest day: {show(risk, 'risk')} risk, {tokens} tokens.")
    drafted: dict[Unit, tuple[str, int]] = {
        "risk": ("risk_budget", math.ceil(HEADROOM * risk / SCALE)),
        "tokens": ("token_budget", max(HEADROOM * tokens, LEAST_TOKENS) if tokens else 0),
    }
    for unit, (key, amount) in drafted.items():
        written = f"{min(amount, 10**12)}/day"
        had, wanted = amounts.limit(table.get(key), unit), amounts.limit(written, unit)
        if had.amount is None or had.amount > (wanted.amount or 0):  # It never raises a limit.
            table[key] = written
