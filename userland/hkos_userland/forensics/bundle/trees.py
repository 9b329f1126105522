"""The tasks of an incident. One program holds a tree and one key seals it, so trees go whole."""

from collections.abc import Iterable
from contextlib import suppress

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.abi.tasks import Task
from hkos_userland.forensics import causes
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View


def tasks_behind(view: View, subjects: list[str], earlier: Iterable[Task] = ()) -> set[str]:
    """`earlier` are the live tasks whose starts are retired."""
    found = set[str]().union(*(_named(view, subject) for subject in subjects))
    agents = {record.agent for _, record in view.records(Selection(tasks=tuple(found)))}
    started = (
        record.event.task
        for agent in agents
        for _, record in view.records(Selection(agent=agent, kinds=("TaskStarted",)))
        if isinstance(record.event, ev.TaskStarted)
    )
    lines = [[*t.ancestors, t.id] for each in (earlier, started) for t in each if t.ancestors]
    roots = {line[0] for line in lines if not found.isdisjoint(line)}
    return found.union(*(line for line in lines if line[0] in roots))


def is_task(view: View, subject: str) -> bool:
    return not _is_number(subject) and any(view.records(Selection(tasks=(subject,))))


def _named(view: View, subject: str) -> set[str]:
    if subject and is_task(view, subject):
        return {subject}
    number = int(subject) if _is_number(subject) else None
    where = Selection(calls=(subject,)) if number is None else Selection(first=number, last=number)
    if not (subject and (records := [record for _, record in view.records(where)])):
        raise Invalid(f'there is no record, call or task "{subject}"; see hkos audit log')
    tasks = {record.task for record in records} - {""}
    if not tasks:
        raise Invalid(f"record {subject} is no task's; name one that is, from hkos audit log")
    with suppress(Invalid):  # Such as a task's end, which has no causes to follow.
        tasks |= causes.incident(view, subject)
    return tasks


def _is_number(subject: str) -> bool:
    return subject.isdecimal() and len(subject) < 19
