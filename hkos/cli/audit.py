"""`hkos audit`."""

from argparse import Namespace
from contextlib import suppress
from itertools import chain, islice

from msgspec import to_builtins

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import KernelError, Unavailable
from hkos.cli.output import clock, inert, json_text, print_json, user
from hkos.home import Home
from hkos.reader.client import ask, ask_one
from hkos.reader.queries.log import Entry, LastCheckpoint, Log
from hkos_userland.forensics.reader import reading as reading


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


def checkpoint(_: Namespace) -> None:
    home = Home.find()
    with suppress(Unavailable):  # With the kernel down, the witness has the last there is.
        operator.ask(home, core.Sign())
    print_json(ask_one(home, LastCheckpoint()))


def verify(options: Namespace) -> None:
    try:
        home = operator.inside(Home.find(), "verify the whole log")
        with reading(home, options.checkpoint, options.public_key) as reader:
            found = reader.verify(payloads=options.payloads)
    except KernelError as error:
        if options.json:
            print_json({"ok": False, "error": str(error)})
        raise
    if options.json:
        print_json({"ok": True, **to_builtins(found)})
        return
    print(f"The log verifies: {found.records} records, {found.unsigned} of them not yet signed.")
    if found.payloads is not None:
        print(f"All {found.payloads} payloads open.")
    if found.torn_bytes:
        print(
            f"The last {found.torn_bytes} bytes are a write that never finished, and are ignored."
        )
    print(f"Witness: {found.witness}")
    if not options.checkpoint:
        print("It is on this host, so it does not bind root; see hkos audit checkpoint.")
