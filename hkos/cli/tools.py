"""`hkos tools`: MCP tools that are suspended because their definitions changed."""

from argparse import Namespace
from contextlib import suppress
from difflib import unified_diff
from pathlib import Path

from msgspec import json

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Invalid, Unavailable
from hkos.cli.output import inert, print_json
from hkos.home import Home
from hkos.reader.client import ask
from hkos.reader.queries.operating import Suspensions
from hkos_fastpath.tools.mcp import bell
from hkos_userland.forensics.suspensions import Suspension


def show(options: Namespace) -> None:
    found = _suspended(home := Home.find())
    if not home.guest:
        _shown(home).parent.mkdir(0o700, parents=True, exist_ok=True)
        _shown(home).write_bytes(json.encode({each.tool: each.digest for each in found}))
    if options.json:
        print_json(found)
        return
    for each in found:
        print(f"{each.tool} is suspended. Its definition has changed to {each.digest}:")
        changes = unified_diff(_lines(each.accepted), _lines(each.offered), lineterm="")
        for line in list(changes)[2:]:
            print(" ", inert(line))
        print(f"To serve it as it now is: hkos tools accept {each.tool}\n")
    if not found:
        print("No tool is suspended.")


def accept(options: Namespace) -> None:
    """Only a version that the operator has been shown: a server may change it again meanwhile."""
    home, tool = operator.inside(Home.find(), "accept a changed tool"), options.name
    if not (now := next((each for each in _suspended(home) if each.tool == tool), None)):
        raise Invalid(f"{tool} is not suspended; see hkos tools")
    shown = json.decode(_shown(home).read_bytes()) if _shown(home).exists() else {}
    if (options.digest or shown.get(tool)) != now.digest:
        raise Invalid(f"{tool} has a version that you have not seen; read it with hkos tools")
    operator.ask(home, core.Accept(tool, now.digest))
    bell.ring(home)
    print(f"Accepted {tool} at {now.digest}.")


def _suspended(home: Home) -> list[Suspension]:
    with suppress(Unavailable):  # With the kernel down, the log has all there is.
        operator.ask(home, core.Sign())
    return list(ask(home, Suspensions()))


def _shown(home: Home) -> Path:
    """In the caller's own folder: root writes nothing in a service's."""
    return home.workspaces.with_name("shown-tools.json")


def _lines(definition: object) -> list[str]:
    return json.format(json.encode(definition, order="sorted")).decode().split("\n")
