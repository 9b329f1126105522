"""`hkos budget`."""

import time
from argparse import Namespace

from hkos.abi.policy import SCALE
from hkos.cli.audit import rebuilt
from hkos.cli.output import print_json, print_table
from hkos.home import Home

WINDOWS = {None: "total", 3600 * 10**9: "hour", 86_400 * 10**9: "day"}


def budget(options: Namespace) -> None:
    state, now_ns = rebuilt(Home.find()), time.time_ns()
    chains = [agent.limits for agent in state.capabilities.policy.agents.values()]
    chains += [task.limits for task in state.capabilities.tasks.values()]
    rows: list[dict[str, str | float | None]] = []
    for budgets, scale in ((state.admission.risk, SCALE), (state.admission.tokens, 1)):
        for level, limit in dict(
            pair for chain in chains for pair in chain[budgets.unit].items()
        ).items():
            account = budgets.accounts[level]
            used = account.used(limit, now_ns)
            rows.append(
                {
                    "level": level,
                    "unit": budgets.unit,
                    "limit": None if limit.amount is None else limit.amount / scale,
                    "per": WINDOWS[limit.window_ns],
                    "spent": (used - account.reserved) / scale,
                    "reserved": account.reserved / scale,
                    "left": None if limit.amount is None else max(0, limit.amount - used) / scale,
                }
            )
    if options.json:
        print_json(rows)
    else:
        header = ("LEVEL", "UNIT", "LIMIT", "PER", "SPENT", "RESERVED", "LEFT")
        print_table(header, (list(row.values()) for row in rows))
