"""Puts a query to whatever the command line names: a bundle, or else the kernel's own log."""

from argparse import Namespace
from collections.abc import Iterator

from hkos.home import Home
from hkos.reader import client
from hkos.reader.queries import Query, Row
from hkos_userland.forensics.view import View
from hkos_userland.forensics.viewer import OWNER


def ask(options: Namespace, query: Query[Row]) -> Iterator[Row]:
    if path := getattr(options, "bundle", None):
        from hkos_userland.forensics.bundle import opened

        with opened(path) as bundle:
            yield from query.rows(View(bundle, OWNER))
    else:
        yield from client.ask(Home.find(), query)


def ask_one(options: Namespace, query: Query[Row]) -> Row:
    (row,) = ask(options, query)
    return row
