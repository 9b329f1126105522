"""`hkos approvals` and `approve`."""

import sys
from argparse import Namespace

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Invalid
from hkos.abi.origins import Origin
from hkos.abi.policy import show as amount
from hkos.cli.output import clock, inert, json_text, number, print_fields, print_json
from hkos.home import Home
from hkos.reader.client import ask, ask_one
from hkos.reader.queries.operating import Approvable, Approvals
from hkos_userland.forensics import pending


def show(options: Namespace) -> None:
    found = list(ask(Home.find(), Approvals(options.id)))
    if options.json:
        return print_json(found)
    for each in found:
        print_fields(f"{each.id}  {each.tool}  ({each.state})", _fields(each))
        print()
    print("Decide with hkos approve ID, or hkos deny ID." if found else "No call is waiting.")
    return None


def approve(options: Namespace) -> None:
    call, short = ask_one(home := Home.find(), Approvable(options.id, options.grant))
    if call.state == "denied":
        raise Invalid(f"{options.id} was denied, and a denial stands until the hold expires")
    if options.grant:
        for level, lack in short.items():
            operator.ask(home, core.TopUp(level, "risk", lack, options.note))
            print(f"Granted {amount(lack, 'risk')} risk to {level}.")
    if call.state == "waiting":
        operator.ask(home, core.Rule(options.id, True, options.note))
    print(f"Approved {options.id}. The same call to {inert(call.tool)} may now run, once.")
    if short and not options.grant:
        lacks = ", and ".join(f"{level} lacks {amount(n, 'risk')}" for level, n in short.items())
        print(
            f"warning: its price does not fit, and an approval never overrides a budget: {lacks};"
            f" hkos approve {options.id} --grant tops it up",
            file=sys.stderr,
        )


def caller_fields(call: pending.Approval | pending.Doubt) -> list[tuple[str, str]]:
    who = f"agent {call.agent}, task {call.task}" if call.agent else f"domain {call.domain}"
    loan = [("lent by", f"domain {call.lender}, whose approvers decide")] if call.lender else []
    return [("from", who), *loan]


def _fields(call: pending.Approval) -> list[tuple[str, str]]:
    room = "no level has a limit" if call.agent else "the caller's budgets pay"
    if call.left is not None:
        fits = "" if call.price <= call.left else ", so it DOES NOT FIT without --grant"
        room = f"{call.level} has {number(call.left)} left{fits}"
    return [
        *caller_fields(call),
        ("args", json_text(call.args)),
        ("reason", call.reason),
        ("price", f"{'none set' if 'unpriced' in call.concerns else number(call.price)}; {room}"),
        *(line for origin in call.origins for line in origin_fields(origin)),
        *([("appeal", json_text(call.appeal))] if call.appeal else []),
        ("expires", clock(call.expires_ns)),
    ]


def origin_fields(origin: Origin) -> list[tuple[str, str]]:
    """Agents' text is quoted, so that it cannot pass for the kernel's own words."""
    source = f"{origin.source} {json_text(origin.name)}" if origin.name else origin.source
    source += f", call {origin.call}" if origin.call else ""
    trust = "trusted" if origin.trusted else "NOT TRUSTED"
    target = f"{trust}: {json_text(origin.argument)} = {json_text(origin.value)}, from {source}"
    seen = [("", f"seen in {json_text(origin.excerpt)}")] if origin.excerpt else []
    return [("target", target), *seen]
