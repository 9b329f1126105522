"""The tasks of an incident. One program holds a tree and one key seals it, so trees go whole."""

from contextlib import suppress

from hkos.abi.errors import Invalid
from hkos.abi.tasks import Task
from hkos_userland.forensics import causes, family
from hkos_userland.forensics.causes.subjects import NUMBERED
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.view import View


def tasks_behind(view: View, subjects: list[str]) -> set[str]:
    found = set[str]().union(*(_named(view, subject) for subject in subjects))
    starts, earlier = Selection(tasks=tuple(found), kinds=("TaskStarted",)), _earlier(view)
    named = (task for task in (*earlier, *family.started(view.records(starts))) if task.id in found)
    for root, agent in {task.root: task.agent for task in named}.items():
        found |= {root} | family.descendants(view, root, agent) | family.below(root, earlier)
    return found


def _earlier(view: View) -> list[Task]:
    """Those whose starts are retired. Only the snapshot has them, and it is for operators."""
    source = view.unfiltered("read the snapshot") if view.viewer.operator else None
    return list(source.state(0).capabilities.tasks.values()) if source and source.retired() else []


def is_task(view: View, subject: str) -> bool:
    return not NUMBERED.fullmatch(subject) and any(view.records(Selection(tasks=(subject,))))


def _named(view: View, subject: str) -> set[str]:
    if subject and is_task(view, subject):
        return {subject}
    numbered = NUMBERED.fullmatch(subject)
    if numbered and numbered[2]:
        return causes.incident(view, subject)
    number = int(numbered[1]) if numbered else None
    where = Selection(calls=(subject,)) if number is None else Selection(first=number, last=number)
    if not (subject and (records := [record for _, record in view.records(where)])):
        raise Invalid(f'there is no record, call or task "{subject}"; see hkos audit log')
    tasks = {record.task for record in records} - {""}
    if not tasks:
        raise Invalid(f"record {subject} is no task's; name one that is, from hkos audit log")
    with suppress(Invalid):  # Such as a task's end, which has no causes to follow.
        tasks |= causes.incident(view, subject)
    return tasks
