"""What must be remembered of a conversation, for its next prompt to begin as its last one did.

A memo is found by the digest of the history that it was made for, so only somebody who sends that
history can reach it. Losing one costs the cached prefix and what was paged in, and nothing else.
"""

import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from msgspec import Struct, json

from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.dialect import Told
from hkos_fastpath.context.trimming import PagedIn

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


@dataclass(slots=True)
class _Kept:
    memo: Memo
    size_bytes: int
    used_at: float


class Memos:
    def __init__(self) -> None:
        self._kept: dict[str, OrderedDict[bytes, _Kept]] = defaultdict(OrderedDict)
        self._bytes: dict[str, int] = defaultdict(int)

    def latest(self, agent: str, digests: list[bytes]) -> Memo:
        """That of the longest history which has one."""
        self._trim(agent)
        kept = self._kept[agent]
        if (digest := next((d for d in reversed(digests) if d in kept), None)) is None:
            return Memo()
        kept.move_to_end(digest)
        kept[digest].used_at = time.monotonic()
        return kept[digest].memo

    def keep(self, agent: str, digest: bytes, memo: Memo) -> None:
        if old := self._kept[agent].pop(digest, None):
            self._bytes[agent] -= old.size_bytes
        size_bytes = MEMO_BYTES + len(json.encode(memo))
        self._kept[agent][digest] = _Kept(memo, size_bytes, time.monotonic())
        self._bytes[agent] += size_bytes
        self._trim(agent)

    def _trim(self, agent: str) -> None:
        kept, stale = self._kept[agent], time.monotonic() - IDLE_S
        while kept and (
            self._bytes[agent] > BYTES_PER_AGENT or next(iter(kept.values())).used_at < stale
        ):
            self._bytes[agent] -= kept.popitem(last=False)[1].size_bytes
