"""The tasks below a task. No index leads to them, but they start while it lives."""

from collections.abc import Iterable

from hkos.abi import records as ev
from hkos.abi.tasks import Task
from hkos_userland.forensics.selection import Numbered, Selection
from hkos_userland.forensics.view import View


def starts_during(view: View, task: str, agent: str) -> Selection:
    """Those of all its descendants are among them."""
    bounds = view.records(Selection(tasks=(task,), kinds=("TaskStarted", "TaskEnded")))
    at = {type(record.event): seq for seq, record in bounds}
    first, last = at.get(ev.TaskStarted), at.get(ev.TaskEnded)
    return Selection(first=first, last=last, agent=agent, kinds=("TaskStarted",))


def started(records: Iterable[Numbered]) -> list[Task]:
    return [record.event.task for _, record in records if isinstance(record.event, ev.TaskStarted)]


def below(task: str, among: Iterable[Task]) -> set[str]:
    return {each.id for each in among if task in each.ancestors}


def descendants(view: View, task: str, agent: str) -> set[str]:
    return below(task, started(view.records(starts_during(view, task, agent))))
