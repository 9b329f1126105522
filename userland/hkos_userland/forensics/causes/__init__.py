"""The causes of a record, and its consequences.

The log records who read which version of a key, and which reply made a call that the agent runs
itself. It cannot record what a model or a program did with what it had. That is inferred, by
finding the same value on both sides, and every link says which of the two it is.
"""

from hkos_userland.forensics.causes.backward import why
from hkos_userland.forensics.causes.forward import onward
from hkos_userland.forensics.causes.graph import Graph
from hkos_userland.forensics.causes.lookups import Lookups
from hkos_userland.forensics.view import View

__all__ = ["Graph", "incident", "onward", "why"]


def incident(view: View, record: int | str) -> set[str]:
    """The tasks that led to a record, and those that it went on to touch, with their ancestors."""
    graphs = why(view, str(record)), onward(view, str(record))
    log, tasks = Lookups(view), {step.task for graph in graphs for step in graph.steps} - {""}
    log.learn_starts(tasks)
    return {id for task in tasks for id in log.lineage(task)}
