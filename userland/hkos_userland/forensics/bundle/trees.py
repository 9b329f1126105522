"""The tasks of an incident. One program holds a tree and one key seals it, so trees go whole."""

from contextlib import suppress

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.abi.tasks import Task
from hkos_userland.forensics import causes
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View


def tasks_behind(view: View, subjects: list[str]) -> set[str]:
    found = set[str]().union(*(_named(view, subject) for subject in subjects))
    started = [*_earlier(view), *_started(view, Selection(tasks=tuple(found)))]
    roots = {(task.ancestors or [task.id])[0]: task for task in started if task.id in found}
    for root, member in roots.items():
        # No index leads from a task to its children, but they start while their root lives.
        bounds = view.records(Selection(tasks=(root,), kinds=("TaskStarted", "TaskEnded")))
        at = {type(record.event): seq for seq, record in bounds}
        life = Selection(first=at.get(ev.TaskStarted), last=at.get(ev.TaskEnded))
        started += _started(view, replace(life, agent=member.agent))
    below = (task.id for task in started if task.ancestors and task.ancestors[0] in roots)
    return found.union(roots, below)


def _earlier(view: View) -> list[Task]:
    """Those whose starts are retired. Only the snapshot has them, and it is for operators."""
    source = view.unfiltered("read the snapshot") if view.viewer.operator else None
    return list(source.state(0).capabilities.tasks.values()) if source and source.retired() else []


def _started(view: View, among: Selection) -> list[Task]:
    events = (record.event for _, record in view.records(replace(among, kinds=("TaskStarted",))))
    return [event.task for event in events if isinstance(event, ev.TaskStarted)]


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
