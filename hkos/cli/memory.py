"""`hkos memory search` and `export`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby

from hkos.abi import pages
from hkos.abi.core import Value
from hkos.abi.errors import Invalid
from hkos.cli.new_file import created
from hkos.cli.output import inert, json_text, print_json, print_table
from hkos.home import Home
from hkos.reader import client
from hkos.reader.queries.memory import InMemory, Kept
from hkos_fastpath.inference.backend import estimate_tokens
from hkos_fastpath.memory.calls import MAX_QUERY_CHARS, Filters, Search
from hkos_userland.forensics.timeline import shortened

WORDS_ALONE = "searched by words alone: this command uses no embedding model"


def search(options: Namespace) -> None:
    """The index is made here, of what this user may see, so it needs no kernel."""
    from hkos_fastpath.memory.areas import namespace_of
    from hkos_fastpath.memory.index import Index
    from hkos_fastpath.memory.ranking import rank

    query = text(options.query)
    if len(query) > MAX_QUERY_CHARS or not query.strip():
        raise Invalid(f"a query is some text, of up to {MAX_QUERY_CHARS} characters")
    entries = {each.key: each.entry for each in kept(options.prefix)}
    indexes = []
    for namespace, keys in groupby(entries, namespace_of):
        indexes.append(index := Index(namespace, ""))
        index.update(((key, entries[key]) for key in keys), 0)
    filters = Filters([options.kind] if options.kind else [], [*map(text, options.tag)])
    hits, _ = rank(indexes, Search("", "", "", query, options.k, [""], [], filters), None)
    found = [page(hit.key, entries[hit.key]) for hit in hits]
    if options.json:
        print_json({"pages": found, "vectors": False, "note": WORDS_ALONE})
    elif found:
        rows = [(p.key, p.version, p.kind, p.labels, shortened(p.value)) for p in found]
        print_table(["KEY", "VERSION", "KIND", "LABELS", "VALUE"], rows)
    else:
        print(f"Nothing matches; {WORDS_ALONE}.")


def export(options: Namespace) -> None:
    found = (page(each.key, each.entry) for each in kept(options.prefix, history=options.history))
    count = 0
    with created(options.out) as file:
        file.write(b"[" * options.json)
        for count, each in enumerate(found, 1):
            file.write(f"{',' * (options.json and count > 1)}{json_text(each)}\n".encode())
        file.write(b"]\n" * options.json)
    if options.out:
        print(inert(f"Wrote {count} pages to {options.out}."), file=sys.stderr)


def kept(prefix: str, *, history: bool = False) -> Iterator[Kept]:
    return client.ask(Home.find(), InMemory(text(prefix), history))


def page(key: str, entry: Value) -> pages.Page:
    return pages.page(key, entry, estimate_tokens(len(entry.json or b"")))


def text(argument: str) -> str:
    try:
        return argument.encode().decode()
    except UnicodeError:
        raise Invalid("an argument is not valid UTF-8") from None
