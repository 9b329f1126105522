"""Which agents hold a copy of which key, and until when. No I/O.

    Invalid    nobody holds the key
    Exclusive  one connection holds it
    Shared     several do
    Modified   a write is under way, and no lease is granted

A write makes its key Modified, outlasts the leases on it, and only then goes to the ledger: the
other way round, one reader could see the new value and a later one the old. Once the write is
durable the key is Invalid. A lease ends when its holder gives it up, or else when its time is over.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Generic, Literal, TypeVar

from hkos.abi.policy import covers

H = TypeVar("H", bound=Hashable)
K = TypeVar("K")

State = Literal["modified", "exclusive", "shared", "invalid"]


@dataclass(eq=False, slots=True)
class Lease(Generic[H]):
    holder: H
    ticket: int
    """The holder's name for it."""
    task: str
    key: str
    until_ns: int
    recall: int = 0
    """The number of the first recall that named it."""


class Directory(Generic[H]):
    def __init__(self) -> None:
        self._by_key: dict[str, set[Lease[H]]] = {}
        self._by_task: dict[str, set[Lease[H]]] = {}
        self._by_holder: dict[H, set[Lease[H]]] = {}
        self._ending: list[tuple[int, int, Lease[H]]] = []
        self._order = count()
        self._keys, self._patterns = Counter[str](), Counter[str]()
        """What is being written, and by how many. A pattern ends in `*`."""

    def state(self, key: str, *, now_ns: int) -> State:
        if self._is_modified(key):
            return "modified"
        holders = {lease.holder for lease in self.on(key, now_ns=now_ns)}
        return "shared" if len(holders) > 1 else "exclusive" if holders else "invalid"

    def grant(self, lease: Lease[H], *, now_ns: int) -> bool:
        """Before the value is read, so that a write which overtakes the read finds the lease."""
        self._expire(now_ns)
        if lease.until_ns <= now_ns or self._is_modified(lease.key):
            return False
        self._by_key.setdefault(lease.key, set()).add(lease)
        self._by_task.setdefault(lease.task, set()).add(lease)
        self._by_holder.setdefault(lease.holder, set()).add(lease)
        heappush(self._ending, (lease.until_ns, next(self._order), lease))
        return True

    def release(self, lease: Lease[H]) -> None:
        if lease in self._by_key.get(lease.key, ()):
            _remove(self._by_key, lease.key, lease)
            _remove(self._by_task, lease.task, lease)
            _remove(self._by_holder, lease.holder, lease)

    def stands(self, lease: Lease[H], *, now_ns: int) -> bool:
        return now_ns < lease.until_ns and lease in self._by_key.get(lease.key, ())

    def modify(self, pattern: str) -> None:
        self._writers(pattern)[pattern] += 1

    def settle(self, pattern: str) -> None:
        """The write is durable, or was not made."""
        writers = self._writers(pattern)
        writers[pattern] -= 1
        if not writers[pattern]:
            writers.pop(pattern)

    def on(self, pattern: str, *, now_ns: int) -> list[Lease[H]]:
        self._expire(now_ns)
        if not pattern.endswith("*"):
            return list(self._by_key.get(pattern, ()))
        covered = (leases for key, leases in self._by_key.items() if covers(pattern, key))
        return [lease for leases in covered for lease in leases]

    def of_task(self, task: str) -> list[Lease[H]]:
        return list(self._by_task.get(task, ()))

    def of_holder(self, holder: H) -> list[Lease[H]]:
        return list(self._by_holder.get(holder, ()))

    def _writers(self, pattern: str) -> Counter[str]:
        return self._patterns if pattern.endswith("*") else self._keys

    def _is_modified(self, key: str) -> bool:
        return key in self._keys or any(covers(pattern, key) for pattern in self._patterns)

    def _expire(self, now_ns: int) -> None:
        while self._ending and self._ending[0][0] <= now_ns:
            self.release(heappop(self._ending)[2])


def _remove(index: dict[K, set[Lease[H]]], name: K, lease: Lease[H]) -> None:
    index[name].remove(lease)
    if not index[name]:
        del index[name]
