"""`hkos audit log`."""

from argparse import Namespace
from itertools import chain, islice

from msgspec import to_builtins

from hkos.cli.output import clock, inert, json_text, user
from hkos.home import Home
from hkos.reader.client import ask
from hkos.reader.queries.log import Entry, Log


def line(entry: Entry) -> str:
    record = entry.record
    who, what = f"{record.agent} {record.task}", type(record.event).__name__
    by = "" if record.uid is None else f"[by {user(record.uid)}] "
    return inert(
        f"{entry.seq:>6}  {clock(record.at_ns)}  {who:<26}  {what:<12}  {by}{entry.detail}"
    )


def log(options: Namespace) -> None:
    opened = options.json and options.payloads
    entries = ask(Home.find(), Log(options.task, options.agent, not options.json, opened))
    if not options.json:
        for entry in entries:
            print(line(entry).rstrip())
        return
    # One array, written as it is read, so that a long log takes no memory.
    first = list(islice(entries, 1))  # A refusal comes before anything is printed.
    print("[", end="")
    for count, entry in enumerate(chain(first, entries)):
        shown = {"seq": entry.seq, **to_builtins(entry.record)}
        shown |= {"payloads": entry.payloads} if opened else {}
        print(",\n" if count else "", json_text(shown), sep="", end="")
    print("]")
