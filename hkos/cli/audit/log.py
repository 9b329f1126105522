"""`hkos audit log`."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from msgspec import to_builtins
from msgspec.structs import replace

from hkos.abi.errors import Unavailable
from hkos.cli.audit.asking import ask
from hkos.cli.output import clock, inert, json_text, user
from hkos.home import Home
from hkos.reader import client
from hkos.reader.queries.log import Entry, Log, More
from hkos_policies.problems import ConfigError
from hkos_userland.forensics.selection import Selection

PAUSE_S = 0.25


def selection(options: Namespace) -> Selection:
    return Selection(
        first=options.first,
        last=options.last,
        since_ns=options.since,
        until_ns=options.until,
        domain=options.domain,
        agent=options.agent,
        tasks=None if options.task is None else (options.task,),
        calls=None if options.call is None else (options.call,),
        tool=options.tool,
        verdict=options.verdict,
    )


def line(entry: Entry) -> str:
    record = entry.record
    who, what = f"{record.agent} {record.task}", type(record.event).__name__
    by = "" if record.uid is None else f"[by {user(record.uid)}] "
    return inert(
        f"{entry.seq:>6}  {clock(record.at_ns)}  {who:<26}  {what:<12}  {by}{entry.detail}"
    )


def log(options: Namespace) -> None:
    if options.follow and (options.bundle or options.last or options.until is not None):
        raise ConfigError("--follow has no end, so it does not go with --until, --last or --bundle")
    query = Log(selection(options), not options.json, options.json and options.payloads)

    def shown(entry: Entry) -> str:
        if not options.json:
            return line(entry).rstrip()
        fields = {"seq": entry.seq, **to_builtins(entry.record)}
        return json_text(fields | ({"payloads": entry.payloads} if query.opened else {}))

    if options.follow:
        with suppress(KeyboardInterrupt):
            for entry in _following(Home.find(), query):
                print(shown(entry))
    elif options.json:
        _print_array(map(shown, ask(options, query)))
    else:
        for entry in ask(options, query):
            print(shown(entry))


def _print_array(items: Iterator[str]) -> None:
    """As it is read, so that a long log takes no memory."""
    first = list(islice(items, 1))  # A refusal comes before anything is printed.
    print("[", end="")
    for count, item in enumerate(chain(first, items)):
        print(",\n" if count else "", item, sep="", end="")
    print("]")


def _following(home: Home, query: Log) -> Iterator[Entry]:
    """Each question names the last record shown, so a restart loses none and repeats none."""
    more, answered, away = More(query), False, False
    while True:
        try:
            for row in client.ask(home, more):
                answered = True
                if isinstance(row, int):
                    more = replace(more, past=max(more.past, row))
                else:
                    more = replace(more, past=row.seq, shown=(row.seq, row.record.at_ns))
                    yield row
            away = False
        except Unavailable as error:
            if not answered:
                raise
            if not away:
                print(inert(f"hkos: waiting, since {error}"), file=sys.stderr)
            away = True
        sys.stdout.flush()
        time.sleep(PAUSE_S)
