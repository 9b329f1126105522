"""The commands of `hkos audit` that read and verify the log."""

from argparse import ArgumentParser
from pathlib import Path

from hkos.cli.options.common import Declare


def filters(parser: ArgumentParser) -> None:
    parser.add_argument("--task", help="only this task's records")
    parser.add_argument("--agent", help="only this agent's records")


def declare(command: Declare) -> None:
    log = command("log", "audit.log:log", "print the log", json=True)
    filters(log)
    log.add_argument("--payloads", action="store_true", help="with --json, open the payloads too")
    command(
        "checkpoint",
        "audit.verify:checkpoint",
        "print a signed checkpoint, to keep elsewhere",
        json=True,
    )
    verify = command(
        "verify", "audit.verify:verify", "check the chain against a checkpoint", json=True
    )
    verify.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="default: the local witness"
    )
    verify.add_argument(
        "--public-key", type=Path, metavar="FILE", help="default: the local witness's"
    )
    verify.add_argument("--payloads", action="store_true", help="open every payload too")
