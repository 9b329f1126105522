"""`hkos audit export`, and `hkos audit verify --bundle`."""

import sys
from argparse import Namespace
from contextlib import suppress
from typing import IO

from msgspec import to_builtins

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import KernelError, Unavailable
from hkos.cli.audit.asking import ask, ask_one
from hkos.cli.audit.log import selection
from hkos.cli.new_file import created
from hkos.cli.output import inert, json_text, print_json
from hkos.home import Home
from hkos.reader.queries.exporting import Export, Report
from hkos_policies.problems import ConfigError
from hkos_userland.forensics.bundle import claims, opened
from hkos_userland.forensics.bundle.checking import Proof
from hkos_userland.forensics.bundle.making import make
from hkos_userland.forensics.reader import reading
from hkos_userland.forensics.selection import ALL

SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".bundle": "bundle", ".html": "html"}


def export(options: Namespace) -> None:
    format = options.format or (
        SUFFIXES.get(options.out.suffix.lower()) if options.out else "jsonl"
    )
    if format is None:
        raise ConfigError(f"give --format, or end the file's name in one of {', '.join(SUFFIXES)}")
    if format == "bundle":
        _check_bundle(options)
    if not options.bundle:
        with suppress(Unavailable):  # With the kernel down, the witness has the last there is.
            operator.ask(Home.find(), core.Sign())
    with created(options.out) as file:
        summary = {"jsonl": _lines, "bundle": _bundle, "html": _report}[format](options, file)
    if options.out:
        print(inert(f"Wrote {options.out}: {summary}."), file=sys.stderr)


def verify(options: Namespace) -> None:
    try:
        with opened(options.bundle, options.checkpoint, options.public_key) as bundle:
            proof = bundle.proof
    except (KernelError, OSError) as error:
        if options.json:
            print_json({"ok": False, "error": str(error)})
        raise
    proved, unproved = list(claims.proved(proof)), list(claims.unproved(proof))
    if options.json:
        print_json({"ok": True, **to_builtins(proof), "proved": proved, "unproved": unproved})
        return
    print(f"The bundle verifies: {_extent(proof)}.")
    for title, sentences in (("Proved", proved), ("Not proved", unproved)):
        print(f"{title}:", *(f"  - {inert(each)}" for each in sentences), sep="\n")


def _check_bundle(options: Namespace) -> None:
    if options.bundle:
        raise ConfigError("a bundle is signed with the state folder's key; leave out --bundle")
    if selection(options) != ALL:
        raise ConfigError("a bundle holds whole tasks, and takes no filter; name a RECORD or TASK")
    if not (options.subjects and options.out):
        raise ConfigError("a bundle needs the incident's RECORD or TASK, and --out FILE")


def _lines(options: Namespace, file: IO[bytes]) -> str:
    count = 0
    for row in ask(options, Export(options.subjects, selection(options), options.payloads)):
        shown = {"seq": row.seq, **to_builtins(row.record)}
        shown |= {} if row.payloads is None else {"payloads": row.payloads}
        file.write(json_text(shown).encode() + b"\n")
        count += 1
    return f"{count} records"


def _bundle(options: Namespace, file: IO[bytes]) -> str:
    with reading(home := operator.inside(Home.find(), "export a bundle")) as reader:
        proof = make(home, reader, options.subjects, file)
    return f"{_extent(proof)}. Whoever has it can read their payloads"


def _extent(proof: Proof) -> str:
    return f"{proof.records} records, for {len(proof.tasks)} task{'s' * (len(proof.tasks) != 1)}"


def _report(options: Namespace, file: IO[bytes]) -> str:
    from hkos.cli.audit.report.page import render  # Only this format needs the templates.

    facts = ask_one(options, Report(options.subjects, selection(options)))
    file.writelines(map(str.encode, render(facts)))
    return f"{len(facts.rows)} records"
