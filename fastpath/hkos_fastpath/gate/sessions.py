"""Which caller holds which task. A task ends when its holder goes."""

import time
from dataclasses import dataclass, field

from hkos.abi import core
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.gate.coherence.holder import Holder
from hkos_fastpath.gate.table import Table

ORPHAN_S = 60
"""After the gate restarts, how long a task waits for its agent to come back."""


@dataclass(eq=False, slots=True)
class Session:
    """One connection. Who it is comes from its key, never from a name in a message."""

    key: str = ""
    agent: str = ""
    tasks: set[str] = field(default_factory=set)
    closed: bool = False
    run: str | None = None
    """It came by a door of this run, so it may use that task, which the run's launcher holds."""
    holder: Holder | None = None
    """How to recall what it caches, if its door can."""


class Sessions:
    def __init__(self, router: Router, table: Table, background: Background) -> None:
        self._router, self._table, self._background = router, table, background
        self._holders: dict[str, Session] = {}
        self._orphans: dict[str, float] = {}

    def hold(self, session: Session, task: str) -> None:
        if task in self._table.tasks:
            self.forget(task)
            self._holders[task] = session
            session.tasks.add(task)
        if session.closed:
            self.close(session)

    def forget(self, task: str) -> None:
        if holder := self._holders.pop(task, None):
            holder.tasks.remove(task)

    def close(self, session: Session) -> None:
        session.closed = True
        held = set(session.tasks)
        for task in held:
            self.forget(task)
            if held.isdisjoint(self._table.tasks[task].ancestors):
                self.end(task, "disconnected")

    def sweep(self) -> None:
        now = time.monotonic()
        unheld = self._table.tasks.keys() - self._holders.keys()
        self._orphans = {task: self._orphans.get(task, now) for task in unheld}
        for task, since in self._orphans.items():
            if now - since >= ORPHAN_S:
                self.end(task, "abandoned")

    def end(self, task: str, reason: str) -> None:
        self.forget(task)
        self._background.start(self._end(task, reason))

    async def _end(self, task: str, reason: str) -> None:
        await self._router.call(core.End(task, reason))
