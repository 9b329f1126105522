"""What must be remembered of a conversation, for its next prompt to begin as its last one did.

A memo is found by its task and the digest of the history that it was made for. Two tasks may send
one history, but what the model wrote for one comes of that task's system prompt and hosted tools,
and has its labels. Losing a memo costs the cached prefix and what was paged in, and nothing else.
"""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct, json

from hkos.abi.tasks import Task
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.dialect import Told
from hkos_fastpath.context.trimming import PagedIn
from hkos_fastpath.gate.table import Table

BYTES_PER_AGENT = 64 << 20
MEMO_BYTES = 512
IDLE_S = 3600


class Aside(Struct, frozen=True):
    """A turn in which the model paged in."""

    at: int
    """The length of the agent's history at the time."""
    turn: list[Json]
    shared: bool
    """Whether it also called the agent's tools. Then the agent has all of it but the page-ins."""
    answers: list[PagedIn] = []


class Memo(Struct, frozen=True):
    stand_ins: dict[str, str] = {}
    asides: list[Aside] = []
    told: dict[int, Told] = {}
    """By `at`, what the agent's own copy of a turn repeats of the asides before it."""
    folded: int = 0
    """How many of the oldest steps are paged out whole."""
    unsigned: frozenset[int] = frozenset()
    """The hashes of the signatures whose thinking is left out."""


@dataclass(slots=True)
class _Kept:
    memo: Memo
    size_bytes: int
    used_at: float


class Memos:
    def __init__(self) -> None:
        self._kept: dict[str, OrderedDict[tuple[str, int], _Kept]] = defaultdict(OrderedDict)
        """By agent, and then by task and digest. The least lately used are first."""
        self._bytes: dict[str, int] = defaultdict(int)
        self._of_task: dict[str, set[tuple[str, int]]] = {}
        """The agent and the digest of each."""

    def following(self, table: Table) -> "Memos":
        """From now on, each goes with its task."""
        table.followers.append(self._follow)
        table.on_stale.append(self._erase)
        self._sweep()
        return self

    def latest(self, task: Task, digests: list[int]) -> Memo:
        """That of the longest history which has one."""
        self._trim(task.agent)
        kept = self._kept[task.agent]
        for digest in reversed(digests):
            if found := kept.get((task.id, digest)):
                kept.move_to_end((task.id, digest))
                found.used_at = time.monotonic()
                return found.memo
        return Memo()

    def keep(self, task: Task, digest: int, memo: Memo) -> None:
        agent, size_bytes = task.agent, MEMO_BYTES + len(json.encode(memo))
        if (task.id, digest) in self._kept[agent]:
            self._drop(agent, task.id, digest)
        self._kept[agent][task.id, digest] = _Kept(memo, size_bytes, time.monotonic())
        self._bytes[agent] += size_bytes
        self._of_task.setdefault(task.id, set()).add((agent, digest))
        self._trim(agent)

    def _follow(self, changes: Mapping[str, Task | None]) -> None:
        self._forget(id for id, task in changes.items() if task is None)

    async def _erase(self, stale: list[str]) -> None:
        """An erased guest, which the table never had, is known by its scratch keys. Any other key
        may be quoted in any result."""
        if all(key.startswith("~") for key in stale):
            self._forget(key[1:].partition("/")[0] for key in stale)
        else:
            self._forget(list(self._of_task))

    def _forget(self, tasks: Iterable[str]) -> None:
        for task in tasks:
            for agent, digest in list(self._of_task.get(task, ())):
                self._drop(agent, task, digest)

    def _sweep(self) -> None:
        for agent in self._kept:
            self._trim(agent)
        asyncio.get_running_loop().call_later(IDLE_S / 60, self._sweep)

    def _trim(self, agent: str) -> None:
        kept, stale = self._kept[agent], time.monotonic() - IDLE_S
        while kept and (
            self._bytes[agent] > BYTES_PER_AGENT or next(iter(kept.values())).used_at < stale
        ):
            self._drop(agent, *next(iter(kept)))

    def _drop(self, agent: str, task: str, digest: int) -> None:
        self._bytes[agent] -= self._kept[agent].pop((task, digest)).size_bytes
        self._of_task[task].remove((agent, digest))
        if not self._of_task[task]:
            del self._of_task[task]
