"""`hkos ps`."""

import shlex
from argparse import Namespace

from hkos import operator
from hkos.abi.tasks import Task
from hkos.cli.output import clock, observe_banner, print_json, print_table, user
from hkos.home import Home
from hkos.supervisor import status

COLUMNS = "parent agent domain state priority started tokens risk labels mode user".split()
COMMAND_CHARS = 60


def ps(options: Namespace) -> None:
    from hkos.reader.client import ask_one
    from hkos.reader.queries.operating import OneTask, Tasks

    if not status.read(home := Home.find()):
        raise operator.not_running(home)
    if options.task:
        task = ask_one(home, OneTask(options.task))
        return print_json(task) if options.json else _print_capabilities(task)
    tasks, observed = ask_one(home, Tasks())
    rows = [
        {
            "id": each.id,
            "parent": each.parent,
            "agent": each.agent,
            "domain": each.domain,
            "state": each.state,
            "priority": each.priority,
            "started": each.started_ns and clock(each.started_ns),
            "tokens": each.tokens,
            "risk": each.risk,
            "labels": each.labels,
            "mode": "OBSERVE" if each.agent in observed else "enforce",
            "user": user(each.uid),
            "command": each.launched.command,
            "workspace": each.launched.workspace,
        }
        for each in tasks
    ]
    if options.json:
        return print_json(rows)
    if observed:
        print(observe_banner(observed), end="\n\n")
    cells = (
        [each.id, *map(row.get, COLUMNS), _brief(each.launched.command)]
        for each, row in zip(tasks, rows, strict=True)
    )
    return print_table(["TASK", *map(str.upper, COLUMNS), "COMMAND"], cells)


def _brief(command: list[str] | None) -> str | None:
    text = shlex.join(command or ())
    return f"{text[: COMMAND_CHARS - 1]}…" if len(text) > COMMAND_CHARS else text or None


def _print_capabilities(task: Task) -> None:
    held = ((c.id, c.right, c.resource, c.parent or "policy") for c in task.capabilities)
    print_table(("CAPABILITY", "RIGHT", "RESOURCE", "FROM"), held)
