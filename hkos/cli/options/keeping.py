"""The commands of `hkos audit` that look after the log."""

from argparse import ArgumentParser
from pathlib import Path

from hkos.cli.options.common import Declare


def _yes(parser: ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="do not ask first")


def declare(command: Declare) -> None:
    command("rotate", "audit.keeping:rotate", "sign checkpoints with a new key", json=True)
    command("snapshot", "audit.keeping:snapshot", "take a snapshot of the state now", json=True)
    erase = command(
        "erase", "audit.keeping:erase", "destroy the keys to a task's payloads", json=True
    )
    erase.add_argument("task", metavar="TASK", help="any task of the tree")
    _yes(erase)
    about = "retire the log's old segments now, to the archive if there is one"
    archive = command("archive", "audit.keeping:archive", about, json=True, config=True)
    archive.add_argument(
        "--older-than", metavar="AGE", help='such as "30d"; default: the retention, or any age'
    )
    _yes(archive)
    about = "write the log, its payloads and its keys to one file"
    backup = command("backup", "audit.keeping_backups:backup", about, json=True)
    backup.add_argument("file", type=Path, metavar="FILE")
    about = "verify a backup, and put it in the state folder"
    restore = command("restore", "audit.keeping_backups:restore", about, json=True, config=True)
    restore.add_argument("file", type=Path, metavar="FILE")
    _yes(restore)
    about = "let effects run again after a restore"
    command("reconcile", "audit.keeping_backups:reconcile", about)
