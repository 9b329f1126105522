"""The commands of `hkos audit` that read and verify the log."""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from hkos.cli.options.common import Declare, whole

VERDICTS = "allowed", "held", "refused", "approved", "denied"

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_SPAN = r"(\d{1,9}(?:\.\d+)?) ?([smhdw]) ?"
_DAYS_AGO = {"today": 0, "yesterday": 1}
_EPOCH = datetime.fromtimestamp(0, UTC)
_RECORD = whole(1, 2**62)


def since(text: str) -> int:
    """The first nanosecond of the time that `text` names."""
    return _period(text)[0]


def until(text: str) -> int:
    """The last: `--until 2031-05-04` takes in that day, and `--until 14:30` that minute."""
    return _period(text)[1] - 1


def _period(text: str) -> tuple[int, int]:
    if text == "now" or re.fullmatch(f"(?:{_SPAN})+(?:ago)?", text):
        ago = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_SPAN, text))
        return (at_ns := max(0, time.time_ns() - int(ago * 1e9))), at_ns + 1
    named = re.fullmatch(
        r"(\d{4}-\d\d-\d\d|today|yesterday)?[T ]?"
        r"(?:(\d\d?:\d\d)(:\d\d(\.\d{1,6})?)?)? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?",
        text,
    )
    try:
        if not (named and (named[1] or named[2])):
            raise ValueError
        day, minute, second, fraction, zone = named.groups("")
        if (day := day or "today") in _DAYS_AGO:
            day = str(date.today() - timedelta(_DAYS_AGO[day]))
        clock = (minute or "00:00").zfill(5) + second + zone.replace("UTC", "Z")
        start = datetime.fromisoformat(f"{day}T{clock}")
        length_s = 10 ** (1 - len(fraction)) if fraction else 1 if second else 60
        end = start + (timedelta(seconds=length_s) if minute else timedelta(days=1))
        return _nanoseconds(start), _nanoseconds(end)
    except (ValueError, OverflowError):
        examples = "2031-05-04, '2031-05-04 14:30', 14:30Z, yesterday or 2h"
        raise ArgumentTypeError(f"{text!r} is no time; write it like {examples}") from None


def _nanoseconds(moment: datetime) -> int:
    since_epoch = (moment.astimezone() - _EPOCH) // timedelta(microseconds=1) * 1000
    return max(0, min(since_epoch, 2**63 - 1))


def _record_or_time(text: str) -> tuple[int | None, int]:
    return (_RECORD(text), 0) if text.isdecimal() else (None, since(text))


def _name(text: str) -> str:
    if not text.isprintable():
        raise ArgumentTypeError(f"nothing is called {text!r}")
    return text


def filters(parser: ArgumentParser) -> None:
    """`hkos.cli.audit.log.selection` reads them."""
    add = parser.add_argument
    about = "as 2031-05-04, '2031-05-04 14:30', 14:30, yesterday or 2h; local if it has no zone"
    add("--since", type=since, metavar="TIME", help=about)
    add("--until", type=until, metavar="TIME", help="up to and including this time")
    add("--first", type=_RECORD, metavar="RECORD", help="from this record")
    add("--last", type=_RECORD, metavar="RECORD", help="up to and including this record")
    add("--domain", type=_name, help="only this domain's records")
    add("--agent", type=_name, help="only this agent's records")
    add("--task", type=_name, help="only this task's records")
    add("--call", type=_name, metavar="ID", help="only those of this call, effect or hold")
    add("--tool", type=_name, help="only those that name this tool")
    add("--verdict", choices=VERDICTS, help="only those that give this verdict")


def declare(command: Declare) -> None:
    log = command("log", "audit.log:log", "print the log", json=True, bundle=True)
    filters(log)
    log.add_argument("--payloads", action="store_true", help="with --json, open the payloads too")
    about = "go on printing records as they come; with --json, an object a line"
    log.add_argument("-f", "--follow", action="store_true", help=about)

    about = "print the capabilities, budgets and memory of an earlier moment"
    state = command("state", "audit.state:state", about, json=True, bundle=True)
    about = "just after this record, or at this time; default: now"
    state.add_argument("--at", type=_record_or_time, metavar="RECORD|TIME", help=about)
    about = "only the keys of memory that begin so"
    state.add_argument("--key", type=_name, default="", metavar="PREFIX", help=about)

    about = "print a signed checkpoint, to keep elsewhere"
    command("checkpoint", "audit.verify:checkpoint", about, json=True)

    about = "check the chain against a checkpoint"
    add = command("verify", "audit.verify:verify", about, json=True, bundle=True).add_argument
    add("--checkpoint", type=Path, metavar="FILE", help="default: the local witness")
    add("--public-key", type=Path, metavar="FILE", help="default: the local witness's")
    add("--archive", type=Path, metavar="DIR", help="check the segments that went there too")
    add("--payloads", action="store_true", help="open every payload too")
