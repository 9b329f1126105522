"""`hkos audit`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import to_builtins

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos.abi.records import Record
from hkos.cli.output import clock, inert, json_text, print_json
from hkos.home import Home
from hkos_userland.forensics.reader import Corrupt, Reader
from hkos_userland.forensics.timeline import describe

if TYPE_CHECKING:
    from hkos_userland.forensics.state import State


def has_log(home: Home) -> bool:
    return any(home.audit.glob("*")) or any(home.witness.glob("*"))


@contextmanager
def reading(home: Home, witness: Path | None = None, key: Path | None = None) -> Iterator[Reader]:
    if not has_log(home) and not witness:
        raise Invalid(f"there is no log in {home.root}; hkos up starts one")
    try:
        yield Reader(home, witness, key)
    except Corrupt as error:
        raise KernelError(f"the log does not verify: {error}") from None


def rebuilt(home: Home) -> "State":
    from hkos_userland.forensics.state import State

    with reading(home) as reader:
        return State(reader.records())


def line(seq: int, record: Record, reader: Reader) -> str:
    who, what = f"{record.agent} {record.task}", type(record.event).__name__
    when, detail = clock(record.at_ns), describe(record, reader.payloads)
    return inert(f"{seq:>6}  {when}  {who:<26}  {what:<12}  {detail}")


def log(options: Namespace) -> None:
    with reading(Home.find()) as reader:
        records = (
            (seq, record)
            for seq, record in reader.records()
            if options.task in (None, record.task) and options.agent in (None, record.agent)
        )
        if not options.json:
            for seq, record in records:
                print(line(seq, record, reader).rstrip())
            return
        # One array, written as it is read, so that a long log takes no memory.
        print("[", end="")
        for count, (seq, record) in enumerate(records):
            opened = {"payloads": reader.payloads(record)} if options.payloads else {}
            print(
                ",\n" if count else "",
                json_text({"seq": seq, **to_builtins(record), **opened}),
                sep="",
                end="",
            )
        print("]")


def checkpoint(_: Namespace) -> None:
    with suppress(Unavailable):  # With the kernel down, the witness has the last there is.
        operator.ask(Home.find(), core.Sign())
    with reading(Home.find()) as reader:
        print_json(reader.checkpoint())


def verify(options: Namespace) -> None:
    try:
        with reading(Home.find(), options.checkpoint, options.public_key) as reader:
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
