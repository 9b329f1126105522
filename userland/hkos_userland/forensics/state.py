"""The kernel's state, rebuilt from the log by the core's own `apply`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from hkos.abi import records as ev
from hkos.abi.policy import Limits, Unit
from hkos_tcb.admission import Admission
from hkos_tcb.capabilities import Capabilities
from hkos_tcb.ledger import Ledger


class State:
    def __init__(self, records: Iterable[tuple[int, ev.Record]]) -> None:
        self.capabilities, self.admission, self.ledger = Capabilities(), Admission(), Ledger()
        self.began: dict[str, ev.Record] = {}
        """The first record of each live task and each key."""
        self.spent: dict[str, Counter[str]] = defaultdict(Counter)
        """The `tokens` and `risk` of each live task."""
        for _, record in records:
            self.apply(record)

    def apply(self, record: ev.Record) -> None:
        self._count(record)
        self.capabilities.apply(record)
        self.admission.apply(record)
        self.ledger.apply(record)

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

    def _count(self, record: ev.Record) -> None:
        match record.event:
            case ev.KeyCreated(key=id):
                self.began[id] = record
            case ev.TaskStarted():
                self.began[record.task] = record
            case ev.TaskEnded(tasks=tasks) | ev.KeyRevoked(tasks=tasks):
                for task in tasks:
                    del self.began[task]
                    self.spent.pop(task, None)
            case ev.Inferred() as used if record.task in self.began:
                self.spent[record.task]["tokens"] += used.prompt_tokens + used.completion_tokens
            case ev.Settled(outcome="committed" | "in_doubt" | "released") if (
                record.task in self.began
            ):
                self.spent[record.task]["risk"] += self.admission.open[record.call].terms.risk
            case ev.Resolved(applied=False) if record.task in self.began:
                self.spent[record.task]["risk"] -= self.admission.doubts[record.call].terms.risk
