"""`hkos audit state`."""

import time
from argparse import Namespace
from collections.abc import Sequence

from hkos.cli.audit.asking import ask_one
from hkos.cli.output import clock, inert, print_json, print_table
from hkos.reader.queries.past import StateAt
from hkos_userland.forensics.timeline import shortened


def state(options: Namespace) -> None:
    seq, at_ns = options.at or (None, time.time_ns())
    then = ask_one(options, StateAt(seq, at_ns, options.key))
    if options.json:
        return print_json(then)
    print(f"At {clock(then.at_ns)}, after record {then.seq}.")
    if not then.whole:
        print("A bundle has only its own tasks, so what others held, spent and wrote is left out.")
    _section(
        "live tasks",
        "TASK PARENT AGENT DOMAIN STATE LABELS",
        [
            (
                t.id,
                t.ancestors[-1:],
                t.agent,
                t.domain,
                "paused" if t.paused else "running",
                [*t.labels],
            )
            for t in then.tasks
        ],
    )
    held = [c for task in then.tasks for c in task.capabilities]
    _section(
        "capabilities",
        "CAPABILITY RIGHT RESOURCE FROM",
        [(c.id, c.right, c.resource, c.parent or "policy") for c in held],
    )
    _section(
        "budgets",
        "LEVEL UNIT LIMIT PER GRANTED SPENT RESERVED LEFT",
        [
            (b.level, b.unit, b.limit, b.per, b.granted, b.spent, b.reserved, b.left)
            for b in then.budgets
        ],
    )
    _section(
        "memory",
        "KEY VERSION WRITER LABELS VALUE",
        [(m.key, m.version, m.writer, m.labels, shortened(m.value)) for m in then.memory],
    )
    for what, calls in (("Held for approval", then.held), ("In doubt", then.in_doubt)):
        if calls:
            print(f"\n{what}: {inert(', '.join(calls))}")
    return None


def _section(what: str, header: str, rows: Sequence[Sequence[object]]) -> None:
    print()
    if rows:
        print_table(header.split(), rows)
    else:
        print(f"No {what}.")
