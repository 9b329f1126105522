"""`hkos effects`."""

from argparse import Namespace

from hkos.cli.audit import reading
from hkos.cli.output import clock, json_text, number, print_fields, print_json
from hkos.home import Home
from hkos_userland.forensics import pending
from hkos_userland.forensics.state import State


def show(options: Namespace) -> None:
    with reading(Home.find()) as reader:
        found = pending.doubts(State(reader.records()), reader)
    if options.json:
        print_json(found)
        return
    for each in found:
        fields = [
            ("from", f"agent {each.agent}, task {each.task}"),
            ("args", json_text(each.args)),
            ("charged", number(each.price)),
            ("cause", json_text(each.cause)),
        ]
        print_fields(f"{each.id}  {each.tool}  (in doubt since {clock(each.since_ns)})", fields)
        print()
    advice = "Find out what happened, then: hkos resolve ID --applied, or --not-applied."
    print(advice if found else "No effect is in doubt.")
