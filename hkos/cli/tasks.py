"""`hkos ps` and `revoke`."""

from argparse import Namespace

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Invalid
from hkos.abi.policy import SCALE
from hkos.abi.syscalls import PRIORITIES
from hkos.cli.output import clock, observe_banner, print_json, print_table
from hkos.home import Home
from hkos.supervisor import status


def ps(options: Namespace) -> None:
    from hkos.cli.audit import rebuilt

    if not status.read(home := Home.find()):
        raise operator.not_running(home)
    state = rebuilt(home)
    tasks = state.capabilities.tasks
    if options.task and options.task not in tasks:
        raise Invalid(f"no live task is called {options.task}; see hkos ps")
    observed = [name for name, agent in state.capabilities.policy.agents.items() if agent.observe]
    if observed and not options.json:
        print(observe_banner(observed), end="\n\n")
    if options.task and options.json:
        return print_json(tasks[options.task])
    if options.task:
        held = (
            (c.id, c.right, c.resource, c.parent or "policy")
            for c in tasks[options.task].capabilities
        )
        return print_table(("CAPABILITY", "RIGHT", "RESOURCE", "FROM"), held)
    rows = [
        {
            "id": task.id,
            "parent": task.ancestors[-1] if task.ancestors else None,
            "agent": task.agent,
            "domain": task.domain,
            "priority": PRIORITIES[task.priority],
            "started": clock(state.born_ns[task.id]),
            "tokens": state.spent[task.id]["tokens"],
            "risk": state.spent[task.id]["risk"] / SCALE,
            "labels": list(task.labels),
            "mode": "OBSERVE" if task.agent in observed else "enforce",
        }
        for task in tasks.values()
    ]
    if options.json:
        return print_json(rows)
    header = (
        "TASK",
        "PARENT",
        "AGENT",
        "DOMAIN",
        "PRIORITY",
        "STARTED",
        "TOKENS",
        "RISK",
        "LABELS",
        "MODE",
    )
    return print_table(header, (list(row.values()) for row in rows))


def revoke(options: Namespace) -> None:
    verb = core.Revoke(options.id) if "." in options.id else core.End(options.id, "revoked")
    operator.ask(Home.find(), verb)
    print(f"Revoked {options.id}, and all that came from it.")
