"""`hkos policy packs`."""

import tomllib
from argparse import Namespace

from hkos.cli.output import print_json, print_table
from hkos_policies import packs


def show(options: Namespace) -> None:
    about = {name: packs.text(name).partition("\n")[0].lstrip("# ") for name in packs.names()}
    if options.name and options.json:
        print_json(tomllib.loads(packs.text(options.name)))
    elif options.name:
        print(packs.text(options.name), end="")
    elif options.json:
        print_json([{"name": name, "about": line} for name, line in about.items()])
    else:
        print_table(("PACK", "FOR"), about.items())
