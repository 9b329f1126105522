"""`hkos audit checkpoint` and `hkos audit verify`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from msgspec import to_builtins

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import KernelError, Unavailable
from hkos.cli.output import inert, print_json
from hkos.home import Home
from hkos.reader.client import ask_one
from hkos.reader.queries.log import LastCheckpoint
from hkos_policies.problems import ConfigError
from hkos_userland.forensics import verification
from hkos_userland.forensics.reader import checking, reading
from hkos_userland.forensics.source import Checkpoint


def checkpoint(_: Namespace) -> None:
    home = Home.find()
    with suppress(Unavailable):  # With the kernel down, the witness has the last there is.
        operator.ask(home, core.Sign())
    print_json(ask_one(home, LastCheckpoint()))


def verify(options: Namespace) -> None:
    if options.bundle:
        if options.archive:
            raise ConfigError("a bundle has no archive; leave out --archive")
        from hkos.cli.audit import export

        export.verify(options)
        return
    if options.archive and not Home(options.archive).audit.is_dir():
        raise ConfigError(f"{options.archive} is no archive: it has no folder called audit")
    try:
        home = operator.inside(Home.find(), "verify the whole log")
        others, unheard = _folder_witnesses(home)
        with checking() if options.checkpoint else reading(home):
            found = verification.verify(
                home,
                options.checkpoint,
                options.public_key,
                payloads=options.payloads,
                archive=options.archive,
                others=others,
            )
    except KernelError as error:
        if options.json:
            print_json({"ok": False, "error": str(error)})
        raise
    unheard |= dict.fromkeys(others.keys() - found.witnesses, "it has only retired records")
    if options.json:
        print_json({"ok": True, **to_builtins(found), "unused_witnesses": unheard})
        return
    print(*map(inert, _findings(found, unheard)), sep="\n")
    if not options.checkpoint and len(found.witnesses) == 1:
        print("It is on this host, so it does not bind root; see hkos audit checkpoint.")


def _folder_witnesses(home: Home) -> tuple[dict[str, Checkpoint], dict[str, str]]:
    """The newest checkpoint of each, or else why it has none."""
    from hkos.supervisor import witnesses

    points, unheard = {}, {}
    for folder in witnesses.folders(home):
        try:
            if point := witnesses.newest(folder):
                points[str(folder)] = point
            else:
                unheard[str(folder)] = "it has no checkpoint yet"
        except OSError as error:
            unheard[str(folder)] = f"it cannot be read: {error}"
    return points, unheard


def _findings(found: verification.Verified, unheard: dict[str, str]) -> Iterator[str]:
    yield f"The log verifies: {found.records} records, {found.unsigned} of them not yet signed."
    if found.first > 1:
        yield (
            f"It begins at record {found.first}. Those before were retired, on record, and a"
            " signed snapshot stands for them; --archive checks them too."
        )
    if found.archived:
        yield f"The first {found.archived} are in the archive."
    if found.rotations:
        yield f"{found.rotations} later keys were followed, each endorsed by one before it."
    if found.erased:
        yield f"{found.payloads} payloads open, and {found.erased} were erased, on record."
    elif found.payloads is not None:
        yield f"All {found.payloads} payloads open."
    if found.torn_bytes:
        yield f"The last {found.torn_bytes} bytes are a write that never finished, and are ignored."
    for name, why in unheard.items():
        yield f"NOT CHECKED against the witness {name}: {why}"
    for name, length in found.witnesses.items():
        yield f"Witness: {name}, up to record {length}"
