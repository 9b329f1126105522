"""`hkos budget`."""

from argparse import Namespace

from hkos import operator
from hkos.abi import core
from hkos.abi.policy import Limits, Unit, show
from hkos.cli.output import print_json, print_table
from hkos.home import Home
from hkos.reader.client import ask, ask_one
from hkos.reader.queries.operating import Balances, Grantable
from hkos_policies import amounts
from hkos_policies.problems import ConfigError, unknown
from hkos_userland.forensics.balances import WINDOWS, Balance


def budget(options: Namespace) -> None:
    rows = list(ask(Home.find(), Balances()))
    if options.json:
        print_json(rows)
    else:
        columns = Balance.__struct_fields__
        cells = ([getattr(row, column) for column in columns] for row in rows)
        print_table([column.upper() for column in columns], cells)


def grant(options: Namespace) -> None:
    unit: Unit = "tokens" if options.tokens else "risk"
    given = amounts.limit(options.amount, unit)
    if not given.amount or given.window_ns:
        raise ConfigError(f"{options.amount!r} is no grant; write a plain number above zero")
    levels = ask_one(home := Home.find(), Grantable(unit))
    level = _level(options.level, levels)
    if levels[level].amount is None:
        raise ConfigError(f"{level} has no limit on {unit}, so a grant would add nothing")
    operator.ask(home, core.TopUp(level, unit, given.amount, options.note))
    window_ns = levels[level].window_ns
    lasts = f", for one {WINDOWS[window_ns]}" if window_ns else ""
    print(f"Granted {show(given.amount, unit)} {unit} to {level}{lasts}.")


def _level(typed: str, levels: Limits) -> str:
    """`refunds`, `agent refunds` and `agent:refunds` all name the same level."""
    name = " ".join(typed.replace(":", " ").split())
    found = [name] if name in levels else [each for each in levels if each.split()[-1] == name]
    if len(found) > 1:
        choices = " or ".join(level.replace(" ", ":") for level in found)
        raise ConfigError(f"{typed!r} is ambiguous; write {choices}")
    if not found:
        if name.removeprefix("task ").startswith("t-"):
            raise ConfigError(f"{typed} is no live task with such a budget; see hkos budget")
        raise unknown("level", typed, levels)
    return found[0]
