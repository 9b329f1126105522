"""`hkos key`."""

import re
from argparse import Namespace

from hkos import operator
from hkos.abi import core
from hkos.cli.output import clock, print_json, print_table, user
from hkos.home import Home


def create(options: Namespace) -> None:
    print(operator.ask(Home.find(), core.CreateKey(options.agent)))


def revoke(options: Namespace) -> None:
    id = re.sub(r"^hkos-(k-\w+)-.*", r"\1", options.key.strip())
    operator.ask(Home.find(), core.RevokeKey(id))
    print(f"Revoked {id}.")


def show(options: Namespace) -> None:
    from hkos.reader.client import ask
    from hkos.reader.queries.operating import Keys

    keys = [
        {
            "id": key.id,
            "agent": key.agent,
            "created": key.created_ns and clock(key.created_ns),
            "holder": user(key.uid),
            # It would work again if the policy took its agent or its holder back.
            "state": "live" if key.works else "lapsed",
        }
        for key in ask(Home.find(), Keys())
    ]
    if options.json:
        print_json(keys)
    else:
        header = "KEY", "AGENT", "CREATED", "HOLDER", "STATE"
        print_table(header, (list(key.values()) for key in keys))
