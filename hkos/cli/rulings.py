"""`hkos deny` and `resolve`. They only ask the kernel, and so read no log."""

from argparse import Namespace

from hkos import operator
from hkos.abi import core
from hkos.cli.output import complain
from hkos.home import Home


def deny(options: Namespace) -> None:
    operator.ask(Home.find(), core.Rule(options.id, False, options.note))
    print(f"Denied {options.id}.")


def resolve(options: Namespace) -> int:
    if options.result and not options.applied:
        return complain("an effect that was not applied has no result; leave out --result", 2)
    operator.ask(Home.find(), core.Resolve(options.id, options.applied, options.result or b"null"))
    if options.applied:
        print(f"{options.id} was applied. It stays charged, and a repeat gets this result.")
    else:
        print(f"{options.id} was not applied. Its price is refunded, and the call may run again.")
    return 0
