"""The commands of `hkos memory`."""

from pathlib import Path

from hkos.cli.options.common import Declare, whole

KEY = "as DOMAIN/AGENT/KEY or DOMAIN/shared/KEY"


def declare(command: Declare) -> None:
    search = command("search", "memory:search", "find entries by their words", json=True)
    search.add_argument("query", metavar="QUERY")
    search.add_argument("-k", type=whole(1, 1000), default=10, help="how many; default: 10")
    search.add_argument("--kind", choices=["working", "episodic", "procedural"])
    search.add_argument("--tag", action="append", default=[], help="it must have this tag")
    export = command("export", "memory:export", "write entries as JSON Lines", json=True)
    export.add_argument("--history", action="store_true", help="earlier versions too")
    export.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    for reading in (search, export):
        reading.add_argument("--prefix", default="", help=f"only keys that begin so, {KEY}")

    about = "destroy every version of some keys, and tasks' copies of their text"
    erase = command("erase", "memory_orders:erase", about, json=True)
    erase.add_argument("keys", nargs="*", metavar="KEY", help=KEY)
    erase.add_argument("--prefix", action="append", default=[], help="all keys that begin so")
    for flag, help in (
        ("--readers", "erase every task that wrote or read one, even if no copy is found in it"),
        ("--copies", "erase the other keys in which a copy is found"),
        ("--yes", "do not ask first"),
    ):
        erase.add_argument(flag, action="store_true", help=help)

    about = "show a key's present version, and take its labels off"
    trust = command("trust", "memory_orders:trust", about, json=True)
    trust.add_argument("key", metavar="KEY", help=KEY)
    trust.add_argument(
        "--version", type=whole(1, 2**63), help="the one that you have read; it does not ask then"
    )
