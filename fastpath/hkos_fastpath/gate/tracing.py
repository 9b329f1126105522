"""Keeps what each task has seen, so that the targets of its calls can be traced.

This lives in memory only. A task that is labelled untrusted and whose content is lost, to a restart
or to the limit on memory, is sealed: none of its messages vouches for a target any more.
"""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from msgspec import json

from hkos.abi.core import Case
from hkos.abi.tasks import UNTRUSTED, Task
from hkos_fastpath.gate.table import Table
from hkos_fastpath.provenance import findings
from hkos_fastpath.provenance.sources import Sources
from hkos_policies.schema import Config

BYTES_PER_KEY = 256 << 20
TASK_BYTES = 8 << 10
MAX_ORIGINS = 200


@dataclass(slots=True)
class _Kept:
    sources: Sources
    size_bytes: int = 0
    used_at: float = 0


class Tracing:
    def __init__(self, config: Config, table: Table) -> None:
        self._config, self._table = config, table
        self._by_key: dict[str, OrderedDict[str, _Kept]] = defaultdict(OrderedDict)
        self._bytes: dict[str, int] = defaultdict(int)
        table.on_stale.append(self._forget_readers)

    def of(self, task: Task) -> Sources | None:
        """Shared by a tree of tasks. None for an agent that has no tool to misuse."""
        agent = self._config.agents.get(task.agent)
        if not (agent and (agent.tools or agent.observe)):
            return None
        root, tasks = task.root, self._by_key[task.key]
        if (kept := tasks.get(root)) is None:
            kept = tasks[root] = _Kept(Sources(self._config.tools))
            for label in (self._table.tasks.get(root) or task).labels:
                kept.sources.mark(label)
                if label == UNTRUSTED:
                    kept.sources.seal()
        tasks.move_to_end(root)
        # Sizes run one addition behind, which keeps the counting in this one place.
        size_bytes = TASK_BYTES + kept.sources.size_bytes
        self._bytes[task.key] += size_bytes - kept.size_bytes
        kept.size_bytes, kept.used_at = size_bytes, time.monotonic()
        while self._bytes[task.key] > BYTES_PER_KEY:
            self._bytes[task.key] -= tasks.popitem(last=False)[1].size_bytes
        return kept.sources

    def case(
        self, task: Task, tool: str, args: bytes, *, pooled: bool = False
    ) -> tuple[Case, set[str]]:
        """For the core, with the labels that bear on it.

        A `pooled` call could have come from any open task of its key, so it answers for them all.
        """
        if (own := self.of(task)) is None:
            return Case(), set()
        others = [
            k.sources for k in self._by_key[task.key].values() if pooled and k.sources is not own
        ]
        origins, labels = found = findings.find(own, others, tool, json.decode(args))
        evidence = {"origins": [json.encode(origins[:MAX_ORIGINS])]} if origins else {}
        return Case(found.untraced, evidence=evidence), labels

    def mark(self, task: Task, labels: Collection[str]) -> None:
        if sources := self.of(task):
            for label in labels:
                sources.mark(label)

    def forget(self, task: Task) -> None:
        if kept := self._by_key[task.key].pop(task.id, None):
            self._bytes[task.key] -= kept.size_bytes

    def sweep(self) -> None:
        stale = time.monotonic() - findings.GUEST_S
        for key, tasks in self._by_key.items():
            for id in [id for id, kept in tasks.items() if kept.used_at < stale]:
                if id not in self._table.tasks:
                    self._bytes[key] -= tasks.pop(id).size_bytes

    async def _forget_readers(self, stale: list[str]) -> None:
        """Or an approver might yet be shown an excerpt of what was erased."""
        keys = set(stale)
        for key, tasks in self._by_key.items():
            for id in [id for id, kept in tasks.items() if keys & kept.sources.recalled]:
                self._bytes[key] -= tasks.pop(id).size_bytes
