"""The commands of `hkos audit` that look into an incident."""

from argparse import REMAINDER, ArgumentTypeError
from pathlib import Path

from hkos.cli.options.common import Declare
from hkos.cli.options.reading import filters


def _tasks(text: str) -> list[str]:
    if not all(ids := text.split(",")):
        raise ArgumentTypeError("a task's id is empty; see hkos audit log")
    return list(dict.fromkeys(ids))


def _file(text: str) -> Path | None:
    return None if text == "-" else Path(text)


def declare(command: Declare) -> None:
    why = command("why", "audit.why:why", "trace an effect to its causes", json=True, bundle=True)
    why.add_argument("record", metavar="RECORD", help="a record's number, or a call id")
    why.add_argument("--forward", action="store_true", help="list what it went on to touch")

    about = "decide every call again, or rerun a task's program against the log"
    replay = command("replay", "audit.replay:replay", about, json=True, bundle=True)
    replay.add_argument(
        "--workspace", type=Path, metavar="DIR", help="the program's; default: this folder"
    )
    replay.add_argument(
        "--env", action="append", default=[], metavar="NAME[=VALUE]", help="as for hkos run"
    )
    about = "only this task, and its children; several are separated by commas"
    replay.add_argument("tasks", nargs="?", type=_tasks, metavar="TASK", help=about)
    replay.add_argument("command", nargs=REMAINDER, metavar="-- COMMAND...")

    about = "show which verdicts another policy changes"
    filters(command("whatif", "audit.whatif:whatif", about, json=True, config=True, bundle=True))

    about = "write JSON Lines, a bundle that verifies by itself, or an HTML report"
    export = command("export", "audit.export:export", about, bundle=True)
    export.add_argument("subjects", nargs="*", metavar="RECORD|TASK", help="the incident")
    export.add_argument(
        "--format", choices=("jsonl", "bundle", "html"), help="default: by the file's suffix"
    )
    about = "the same as --format jsonl"
    export.add_argument("--json", action="store_const", dest="format", const="jsonl", help=about)
    export.add_argument("--out", type=_file, metavar="FILE", help="default: standard output")
    export.add_argument("--payloads", action="store_true", help="in JSON Lines, open the payloads")
    filters(export)
