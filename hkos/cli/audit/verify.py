"""`hkos audit checkpoint` and `verify`."""

from argparse import Namespace
from contextlib import suppress

from msgspec import to_builtins

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import KernelError, Unavailable
from hkos.cli.output import print_json
from hkos.home import Home
from hkos.reader.client import ask_one
from hkos.reader.queries.log import LastCheckpoint
from hkos_userland.forensics.reader import reading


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
