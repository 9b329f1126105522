"""The request behind the start of a task. The log has only the task that came of it."""

from typing import get_args

from msgspec.structs import replace

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.abi.policy import Right
from hkos.abi.tasks import Task
from hkos_tcb.capabilities import Capabilities


def asked_for(task: Task, capabilities: Capabilities, now_ns: int) -> core.Start:
    """Whatever `task` has less of than it would have inherited, it asked for."""
    parent = task.ancestors[-1] if task.ancestors else None
    bare = core.Start("", task.key, parent, b"", id=task.id)
    started = capabilities.decide_start(bare, task.id, task.slot, now_ns=now_ns)
    if isinstance(started, Refusal):
        return bare
    whole, own = started.task, f"task {task.id}"
    held = {right: _names(task, right) for right in get_args(Right)}
    deadline_ns = task.deadline_ns if _ends_sooner(task, whole) else None
    return replace(
        bare,
        only={right: names for right, names in held.items() if names != _names(whole, right)},
        budgets={unit: at[own].amount or 0 for unit, at in task.limits.items() if own in at},
        context_tokens=None if task.context_tokens == whole.context_tokens else task.context_tokens,
        time_ns=None if deadline_ns is None else max(1, deadline_ns - now_ns),
        priority=None if task.priority == whole.priority else task.priority,
    )


def alike(recorded: ev.TaskStarted, again: ev.TaskStarted) -> bool:
    """But for the numbering of capabilities."""
    one, other = recorded.task, again.task
    return (
        all(_names(one, right) == _names(other, right) for right in get_args(Right))
        and not _ends_sooner(other, one)
        and replace(one, capabilities=other.capabilities, deadline_ns=other.deadline_ns) == other
    )


def _names(task: Task, right: Right) -> list[str]:
    return sorted({held.resource for held in task.capabilities if held.right == right})


def _ends_sooner(one: Task, other: Task) -> bool:
    if one.deadline_ns is None or other.deadline_ns is None:
        return one.deadline_ns is not None
    return one.deadline_ns < other.deadline_ns
