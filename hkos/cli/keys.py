"""`hkos key`."""

import re
from argparse import Namespace

from hkos import operator
from hkos.abi import core
from hkos.cli.output import clock, print_json, print_table
from hkos.home import Home


def create(options: Namespace) -> None:
    print(operator.ask(Home.find(), core.CreateKey(options.agent)))


def revoke(options: Namespace) -> None:
    id = re.sub(r"^hkos-(k-\w+)-.*", r"\1", options.key.strip())
    operator.ask(Home.find(), core.RevokeKey(id))
    print(f"Revoked {id}.")


def show(options: Namespace) -> None:
    from hkos.cli.audit import rebuilt

    state = rebuilt(Home.find())
    keys = [
        {"id": key.key, "agent": key.agent, "created": clock(state.born_ns[key.key])}
        for key in state.capabilities.keys.values()
    ]
    if options.json:
        print_json(keys)
    else:
        print_table(("KEY", "AGENT", "CREATED"), (list(key.values()) for key in keys))
