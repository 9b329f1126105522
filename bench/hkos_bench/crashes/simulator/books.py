"""What agents and operators were told, and what each later answer must therefore be.

A call that was cut off may or may not have happened. So a check demands only what had been
acknowledged before its call began, and allows whatever had been asked for before it ended.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from msgspec import json

from hkos.abi import records as ev
from hkos.abi.syscalls import Stored
from hkos_bench.crashes.simulator.clock import Clock
from hkos_bench.crashes.simulator.disk import Disk
from hkos_bench.crashes.simulator.terms import DOMAINS, TOKENS, Terms
from hkos_bench.crashes.simulator.trail import Trail
from hkos_bench.crashes.violation import Promise, Violations

EVERYTHING = "*"
FLEETING = "shared/fleeting"
"""The one key that is deleted, expires and is erased, and so may be found empty."""


@dataclass(eq=False)
class Task:
    id: str
    agent: str
    parent: "Task | None"
    rights: set[str]
    """Tools, and `write`."""
    budget: int | None
    labels: set[str]
    """One set for its whole tree."""
    lost: dict[str, int] = field(default_factory=dict)
    """When the loss of a right, or of `EVERYTHING`, was acknowledged."""
    reads: int = 0
    """Its answered calls to tools that only read, since its gate last started."""

    @property
    def domain(self) -> str:
        return DOMAINS[self.agent]

    def lineage(self) -> Iterator["Task"]:
        yield self
        yield from self.parent.lineage() if self.parent else ()

    def may(self, right: str, since_ns: int) -> bool:
        return all(
            right in task.rights
            and all(task.lost.get(lost, inf) > since_ns for lost in (right, EVERYTHING))
            for task in self.lineage()
        )


@dataclass
class Write:
    key: str
    labels: frozenset[str]
    version: int = 0
    """Unknown until it is acknowledged."""
    expires_ns: int = 0


class Books:
    def __init__(self, clock: Clock, disk: Disk, trail: Trail, violations: Violations) -> None:
        self.now_ns, self.trail, self.check = clock.time_ns, trail, violations.check
        self._disk = disk
        self.tasks: dict[str, Task] = {}
        self._terms: list[tuple[Terms, float]] = []
        """Each, with when it was certainly no longer in force."""
        self.writes: list[Write] = []
        self.versions: dict[str, list[int]] = defaultdict(lambda: [0])
        """By key, each that an agent has been shown."""
        self.restoring: set[str] = set()
        """The namespaces in which a checkpoint may have put values back."""
        self._tokens = Counter[str]()

    def propose(self, terms: Terms) -> None:
        self._terms.append((terms, inf))

    def adopt(self) -> None:
        """The last that was proposed."""
        self._terms[:-1] = [(t, min(end, self.now_ns())) for t, end in self._terms[:-1]]

    def terms(self, since_ns: int) -> list[Terms]:
        return [terms for terms, end_ns in self._terms if end_ns >= since_ns]

    def acknowledged(self, on_disk: object, what: str) -> None:
        promise: Promise = "fail closed" if self._disk.full else "acknowledged is durable"
        self.check(on_disk, promise, f"{what} was acknowledged, and is not on disk")

    def started(self, task: Task) -> None:
        self.tasks[task.id] = task
        starts = self.trail.records(ev.TaskStarted)
        self.acknowledged(any(record.task == task.id for record in starts), f"task {task.id}")
        if task.parent:
            most = min((t.budget for t in task.parent.lineage() if t.budget), default=inf)
            narrow = task.rights <= task.parent.rights and (task.budget or 0) <= most
            self.check(narrow, "narrowing", f"task {task.id} holds what its parent lacks")

    def wrote(self, task: Task, write: Write, if_version: int | None, since_ns: int) -> None:
        event = ev.Wrote(key := write.key, version := write.version, write.expires_ns)
        self.check(task.may("write", since_ns), "narrowing", f"task {task.id} wrote with no right")
        self.acknowledged(event in self.trail.events(ev.Wrote), key)
        if if_version is not None and not self._restorable(key):
            lost = [other for other in self.versions[key] if if_version < other < version]
            self.check(not lost, "acknowledged is durable", f"a swap of {key} overwrote {lost}")
        self.versions[key].append(version)

    def read(self, task: Task, key: str, got: Stored, least: int, since_ns: int) -> None:
        """`least` is the highest version that anybody had been shown when the call began."""
        restorable = self._restorable(key)
        fresh = got.version >= least or (not got.json and (restorable or key.endswith(FLEETING)))
        self.check(fresh, "acknowledged is durable", f"{key} fell from {least} to {got.version}")
        if not key.startswith(f"{task.domain}/"):
            lent = key.startswith("shop/") and any(terms.lends for terms in self.terms(since_ns))
            self.check(lent, "domains", f"{task.agent} read {key}, which is not shared")
            reads = self.trail.records(ev.Read)
            noted = any(r.task == task.id and r.event == ev.Read(key, got.version) for r in reads)
            self.check(noted, "domains", f"{task.agent} read {key} with no record on disk")
        if got.json:
            source = self.writes[json.decode(got.json)]
            self.check(source.key == key, "domains", f"{key} gave the value of {source.key}")
            same = restorable or source.version in (0, got.version)
            self.check(same, "acknowledged is durable", f"{key} has another version's value")
            self.check(
                not 0 < source.expires_ns <= since_ns, "erasure", f"{key} has outlived its time"
            )
            self.check(source.labels <= {*got.labels}, "taint", f"{key} has lost a label")
            task.labels |= source.labels
        self.versions[key].append(got.version)

    def inferred(self, task: Task, tokens: int) -> None:
        self._tokens[task.agent] += tokens
        used = self._tokens[task.agent]
        self.check(used <= TOKENS, "budget", f"{task.agent} has used {used} tokens of {TOKENS}")

    def _restorable(self, key: str) -> bool:
        return key.startswith(tuple(self.restoring))
