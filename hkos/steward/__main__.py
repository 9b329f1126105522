"""One round of the steward's work: `python -m hkos.steward HOME`.

Standard input carries the `[audit]` table, and is then a lifeline.
"""

import logging
import os
import sys
import threading
from pathlib import Path

from msgspec import msgpack

from hkos import wire
from hkos.abi.errors import KernelError
from hkos.home import Home
from hkos.steward import orders, retention, snapshotting
from hkos.supervisor import upkeep
from hkos_policies.amounts import duration_ns
from hkos_policies.schema import Audit
from hkos_tcb.chain import Corrupt
from hkos_userland.forensics.index import catch_up


def tend(home: Home, audit: Audit) -> list[str]:
    """Returns what went wrong. A chore that fails does not keep the others from being done."""

    def snapshot() -> None:
        if snapshotting.is_due(home):
            snapshotting.take(home)

    def retire() -> None:
        retention.finish(home)
        if age_ns := duration_ns(audit.retention):
            retention.apply(home, age_ns, Path(audit.archive) if audit.archive else None)

    def index() -> None:
        catch_up(home)

    troubles = []
    for name, chore in {"snapshot": snapshot, "retention": retire, "index": index}.items():
        try:
            with orders.alone(home):
                chore()
        except (Corrupt, KernelError, OSError) as error:
            troubles.append(f"{name}: {error}")
    return troubles


def _die_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(1)


def main(home: Home) -> int:
    message = wire.receive(sys.stdin.buffer)
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    trouble = "; ".join(tend(home, msgpack.decode(message, type=Audit)))
    if trouble and trouble != upkeep.read(home).trouble:
        logging.error("%s", trouble)
    upkeep.report_round(home, trouble)
    return upkeep.REPORTED if trouble else 0


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s steward: %(message)s")
    os._exit(main(Home(Path(sys.argv[1]))))
