"""The kernel's state, rebuilt from the log by the core's own `apply`."""

from collections.abc import Callable, Iterable

from hkos.abi import records as ev
from hkos.abi.policy import Limits, Unit
from hkos_tcb.snapshots import Snapshot


class State:
    def __init__(
        self,
        records: Iterable[tuple[int, ev.Record]],
        start: Snapshot | None = None,
        *,
        whole: bool = True,
    ) -> None:
        """If the records are not `whole`, other tasks' writes to memory are missing among them."""
        self._core = core = start or Snapshot()
        self._whole = whole
        self.capabilities, self.admission = core.capabilities, core.admission
        self.ledger = core.ledger
        for _, record in records:
            self.apply(record)

    def apply(self, record: ev.Record) -> None:
        if not self._whole:
            match record.event:
                case ev.Wrote(version=version):
                    self.ledger.version = version - 1
                case ev.Restored(versions=versions) if versions:
                    self.ledger.version = min(versions.values()) - 1
        self._core.apply(record)

    def levels(self, unit: Unit, wanted: Callable[[str], bool]) -> Limits:
        """Every level of the policy's agents and of the live tasks, in the domains wanted."""
        agents, tasks = self.capabilities.policy.agents, self.capabilities.tasks
        chains = [agent.limits for agent in agents.values() if wanted(agent.domain)]
        chains += [task.limits for task in tasks.values() if wanted(task.domain)]
        return {level: limit for chain in chains for level, limit in chain[unit].items()}

    def limits_now(self, agent: str, then: Limits) -> Limits:
        """The risk limits that now bind a call which was first made under those of `then`."""
        rule, live = self.capabilities.policy.agents.get(agent), self.capabilities.tasks
        own = {level: limit for level, limit in then.items() if level.removeprefix("task ") in live}
        return (rule.limits["risk"] if rule else {}) | own
