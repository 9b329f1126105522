"""`hkos audit whatif`."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from hkos.cli.approvals import origin_fields
from hkos.cli.audit.asking import ask_one
from hkos.cli.audit.log import selection
from hkos.cli.audit.replay import calls, print_call, print_undecided, told
from hkos.cli.output import inert, number, print_json, print_table
from hkos.reader.queries.replaying import WhatIf
from hkos_policies import loader
from hkos_userland.forensics.replay.otherwise import Change


def whatif(options: Namespace) -> None:
    path = options.config or Path("hkos.toml")
    found = ask_one(options, WhatIf(loader.load(path, here=False), selection(options)))
    if options.json:
        print_json(found)
        return
    for change in found.changes:
        print_call(change, _fields(change))
    if found.changes:
        _print_summary(found.changes)
    changed = len(found.changes) or "none"
    print(inert(f"Of {calls(found.judged)}, {path} changes the verdict on {changed}."))
    if found.changes:
        held = f" ({number(found.risk_held)} of it held for approval)" if found.risk_held else ""
        print(f"Risk that it would have stopped: {number(found.risk_stopped)}{held}.")
        print(f"Risk that it would have let through: {number(found.risk_let_through)}.")
    if found.repriced:
        print(f"{calls(found.repriced)} that both policies allow would have had another price.")
    print_undecided(found.undecided)
    print(*found.notes, sep="\n")


def _fields(change: Change) -> list[tuple[str, str]]:
    return [
        ("was", told(change.recorded)),
        ("would be", told(change.otherwise)),
        *(("rule", line) for line in change.rule),
        *(line for origin in change.origins for line in origin_fields(origin)),
    ]


def _print_summary(changes: list[Change]) -> None:
    counts, risks = Counter[tuple[str, ...]](), dict[tuple[str, ...], float]()
    for change in changes:
        was, now = change.recorded, change.otherwise
        rules = ",".join((was if now.verdict == "allowed" else now).rules) or "-"
        what = change.target if change.action == "call" else change.action
        counts[group := (what, was.verdict, now.verdict, rules)] += 1
        risks[group] = risks.get(group, 0) + change.risk
    print_table(
        ("CALL", "WAS", "WOULD BE", "RULE", "COUNT", "RISK"),
        ((*group, count, round(risks[group], 6)) for group, count in counts.most_common()),
    )
    print()
