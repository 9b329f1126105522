"""`hkos effects`."""

from argparse import Namespace

from hkos.cli.approvals import caller_fields
from hkos.cli.output import clock, json_text, number, print_fields, print_json
from hkos.home import Home
from hkos.reader.client import ask
from hkos.reader.queries.operating import Doubts


def show(options: Namespace) -> None:
    found = list(ask(Home.find(), Doubts()))
    if options.json:
        print_json(found)
        return
    for each in found:
        fields = [
            *caller_fields(each),
            ("args", json_text(each.args)),
            ("charged", number(each.price)),
            ("cause", json_text(each.cause)),
        ]
        print_fields(f"{each.id}  {each.tool}  (in doubt since {clock(each.since_ns)})", fields)
        print()
    advice = "Find out what happened, then: hkos resolve ID --applied, or --not-applied."
    print(advice if found else "No effect is in doubt.")
