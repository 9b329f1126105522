"""How tasks and the policy stood at each moment.

A hot call is recorded after it ends, and was judged by the gate's copy of the table, which follows
the log by a moment. So the state at its place in the log may be newer than any that it met.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from typing import TypeVar

from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.abi.policy import Policy
from hkos.abi.tasks import Task, gone
from hkos_tcb.capabilities import Capabilities

T = TypeVar("T")
Versions = list[tuple[int, T]]
"""Each with the time from which it stood."""

MAX_ENDED = 50_000


class Past:
    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self.policies: Versions[Policy] = [(0, capabilities.policy)] * bool(capabilities.keys)
        self.tasks: dict[str, Versions[Task | Refusal]] = {
            id: [(0, task)] for id, task in capabilities.tasks.items()
        }
        self._ended = OrderedDict[str, None]()
        self.since_ns = math.inf if capabilities.keys else 0
        """If earlier records are retired, the time of the first that is not."""

    def note(self, record: ev.Record) -> None:
        """Once the capabilities have applied it."""
        self.since_ns = min(self.since_ns, record.at_ns)
        match record.event:
            case ev.Booted(policy=policy) | ev.Reloaded(policy=policy):
                self.policies.append((record.at_ns, policy))
                changed = list(self.tasks.keys() - self._ended.keys())
            case ev.TaskStarted(task=task):
                changed = [task.id]
            case (
                ev.TaskEnded(tasks=changed)
                | ev.KeyRevoked(tasks=changed)
                | ev.Revoked(tasks=changed)
                | ev.Paused(tasks=changed)
                | ev.Resumed(tasks=changed)
            ):
                pass
            case _:
                return
        for id in changed:
            self.add(id, self._capabilities.tasks.get(id) or gone(id), record.at_ns)

    def add(self, id: str, version: Task | Refusal, at_ns: int) -> None:
        versions = self.tasks.setdefault(id, [])
        if not versions or versions[-1][1] != version:
            versions.append((at_ns, version))
        self._ended.pop(id, None)
        if isinstance(version, Refusal):
            self._ended[id] = None
            if len(self._ended) > MAX_ENDED:
                del self.tasks[self._ended.popitem(last=False)[0]]


def between(versions: Versions[T], first_ns: int, last_ns: int) -> list[T]:
    """Those that stood at any time in this span, the latest first."""
    first, last = (bisect_right(versions, ns, key=lambda v: v[0]) for ns in (first_ns, last_ns))
    return [version for _, version in reversed(versions[max(0, first - 1) : last])]
