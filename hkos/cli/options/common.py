"""How a command is declared, and the options that several share."""

from argparse import ArgumentParser, ArgumentTypeError, _SubParsersAction
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"
Declare = Callable[..., ArgumentParser]
"""`command`, within one group."""


def command(
    within: Commands,
    name: str,
    run: str,
    help: str,
    *,
    json: bool = False,
    config: bool = False,
    bundle: bool = False,
) -> ArgumentParser:
    """`run` is `module:function`, under `hkos.cli`."""
    made = within.add_parser(name, help=help, description=help)
    made.set_defaults(run=run)
    if json:
        made.add_argument("--json", action="store_true", help="print JSON")
    if config:
        made.add_argument("--config", type=Path, metavar="FILE", help="default: ./hkos.toml")
    if bundle:
        about = "read an exported bundle, in place of the state folder"
        made.add_argument("--bundle", type=Path, metavar="FILE", help=about)
    return made


def whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return read
