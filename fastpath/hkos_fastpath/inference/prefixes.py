"""Which beginnings of prompts a backend has probably cached, for each domain. No I/O.

A prompt is cut into blocks, and each block is named by a keyed hash of the domain and of all the
text up to its end. So the scheduler compares prompts without seeing them, and two domains never
have a block in common.
"""

import hashlib
import os
from bisect import bisect_left, bisect_right
from collections import OrderedDict, defaultdict

BLOCKS_PER_DOMAIN = 32_768
WARM_NS = 300 * 10**9
"""Backends do not say what they evict. After this long, a block is taken to be cold."""

ENDS = [0]
"""Where blocks end. They grow along the prompt, so a long one costs few hashes."""
while ENDS[-1] < 1 << 26:
    ENDS.append(ENDS[-1] + max(256, ENDS[-1] // 16))


class Prefixes:
    def __init__(self) -> None:
        self._key = os.urandom(32)
        self._warm: dict[str, OrderedDict[bytes, int]] = defaultdict(OrderedDict)

    def blocks(self, domain: str, text: bytes) -> list[bytes]:
        running, view, names = (
            hashlib.sha256(self._key + domain.encode() + b"\0"),
            memoryview(text),
            [],
        )
        for n in range(1, bisect_right(ENDS, len(text))):
            running.update(view[ENDS[n - 1] : ENDS[n]])
            names.append(running.digest())
        return names

    def cached(self, domain: str, blocks: list[bytes], *, now_ns: int) -> int:
        """How many of the leading blocks are warm."""
        warm = self._warm[domain]
        return bisect_left(blocks, True, key=lambda block: warm.get(block, now_ns) <= now_ns)

    def remember(self, domain: str, blocks: list[bytes], *, now_ns: int) -> None:
        warm = self._warm[domain]
        # Last to first, so that a block is never evicted before those that extend it.
        for block in reversed(blocks):
            warm[block] = now_ns + WARM_NS
            warm.move_to_end(block)
        while len(warm) > BLOCKS_PER_DOMAIN:
            warm.popitem(last=False)
