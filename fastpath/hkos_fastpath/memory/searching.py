"""Serves searches. It holds the indexes, within a budget, and fills in the vectors that they lack.

An index is only a copy. It is dropped when it is in doubt or in the way, and is built again from
the ledger by the next search that needs it.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hkos.abi.core import Value
from hkos.abi.errors import KernelError, Unavailable
from hkos.abi.policy import covers
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.memory.areas import areas, namespace_of
from hkos_fastpath.memory.calls import Found, Search
from hkos_fastpath.memory.embedder import Embedder
from hkos_fastpath.memory.index import Index
from hkos_fastpath.memory.mirror import Mirror
from hkos_fastpath.memory.ranking import rank

BATCH_TEXTS, BATCH_CHARS = 32, 4096
"""Small, so that a write or a query never waits long behind a batch."""
FEW, FEW_S = 64, 2
"""A search waits this long for the vectors of so few entries."""
SCRATCH_IDLE_S, SWEEP_S, TOO_LARGE_S = 600, 60, 60


class Searching:
    def __init__(self, router: Router, embedder: Embedder, budget_bytes: int) -> None:
        self._router, self._embedder, self._budget_bytes = router, embedder, budget_bytes
        self._thread, self._background = ThreadPoolExecutor(1, "search"), Background()
        self._mirrors: dict[str, dict[tuple[str, ...], Mirror]] = {}
        self._filling: dict[Mirror, asyncio.Task[None]] = {}
        self._one_batch = asyncio.Lock()
        self._too_large: dict[tuple[str, ...], float] = {}
        self._sweep()

    def watch(self, key: str, value: Value | None) -> None:
        namespace = namespace_of(key)
        if value:
            for mirror in self._mirrors.get(namespace, {}).values():
                mirror.hear(key, value)
                if mirror.due:
                    mirror.catch_up().add_done_callback(lambda _: self._trim())
        elif namespace:
            # The whole index goes, since the words of a removed row linger in its segment.
            self._mirrors.pop(namespace, None)
        else:
            self._mirrors = {n: held for n, held in self._mirrors.items() if not covers(key, n)}

    async def search(self, call: Search) -> Found:
        wanted = areas(call.within, call.readable)
        embedding = self._background.start(self._embedder.query(call.domain, call.query))
        mirrors = [self._mirror(*area, call.domain) for area in wanted.items()]
        for mirror in mirrors:
            await mirror.scan(self._router, call, partial(self._check_size, mirror))
            await mirror.catch_up()
            self._check_size(mirror)
        try:
            vector, note = await embedding, ""
            unrelated = await self._embedder.unrelated(call.domain) if call.alike else []
            await self._fill_soon(mirrors)
        except KernelError as error:
            vector, unrelated, note = None, [], f"searched by words alone: {error}"
        ranking = partial(rank, [mirror.index for mirror in mirrors], call, vector, unrelated)
        hits, lacking = await asyncio.wrap_future(self._thread.submit(ranking))
        if lacking:
            note = f"entries that have no vector yet were searched by words alone: {lacking}"
        return Found(hits, vector is not None, note)

    def _mirror(self, namespace: str, patterns: tuple[str, ...], domain: str) -> Mirror:
        if time.monotonic() < self._too_large.get(patterns, 0):
            raise self._no_room()
        held = self._mirrors.setdefault(namespace, {})
        if patterns not in held or held[patterns].broken:
            owner = domain if namespace[0] == "~" else namespace.partition("/")[0]
            index = Index(namespace, self._embedder.model)
            held[patterns] = Mirror(index, patterns, owner, self._thread)
        held[patterns].searched_at = time.monotonic()
        return held[patterns]

    async def _fill_soon(self, mirrors: list[Mirror]) -> None:
        behind = [mirror for mirror in mirrors if mirror.index.unembedded]
        for mirror in behind:
            if mirror not in self._filling:
                self._filling[mirror] = self._background.start(self._fill(mirror))
        if few := [self._filling[each] for each in behind if len(each.index.unembedded) <= FEW]:
            await asyncio.wait(few, timeout=FEW_S)

    async def _fill(self, mirror: Mirror) -> None:
        index = mirror.index
        try:
            while index.unembedded and self._holds(mirror):
                async with self._one_batch:
                    batch = await mirror.on_thread(partial(index.backlog, BATCH_TEXTS, BATCH_CHARS))
                    if batch:
                        made = await self._embedder.at_leisure(mirror.domain, [*batch.values()])
                        await mirror.on_thread(partial(list, map(index.embedded, batch, made)))
        finally:
            del self._filling[mirror]
        self._trim()

    def _check_size(self, mirror: Mirror) -> None:
        if mirror.index.bytes > self._budget_bytes:
            self._drop(mirror)
            self._too_large[mirror.patterns] = time.monotonic() + TOO_LARGE_S
            raise self._no_room()
        self._trim()

    def _no_room(self) -> Unavailable:
        return Unavailable(
            f"this memory is too large to search in {self._budget_bytes >> 20} MB; delete some of"
            " it, or raise index_mb under [memory]"
        )

    def _trim(self) -> None:
        held = self._all()
        if (excess := sum(mirror.bytes for mirror in held) - self._budget_bytes) > 0:
            for mirror in sorted(held, key=lambda mirror: mirror.searched_at):
                if excess > 0:
                    excess -= mirror.bytes
                    self._drop(mirror)

    def _sweep(self) -> None:
        """A scratch index goes when its tree ends, but a search under way may make it again."""
        now = time.monotonic()
        for mirror in self._all():
            idle = mirror.index.namespace[0] == "~" and now - mirror.searched_at > SCRATCH_IDLE_S
            if idle or mirror.broken:
                self._drop(mirror)
        self._too_large = {area: until for area, until in self._too_large.items() if until > now}
        asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def _all(self) -> list[Mirror]:
        return [mirror for held in self._mirrors.values() for mirror in held.values()]

    def _holds(self, mirror: Mirror) -> bool:
        return self._mirrors.get(mirror.index.namespace, {}).get(mirror.patterns) is mirror

    def _drop(self, mirror: Mirror) -> None:
        if self._holds(mirror):
            del (held := self._mirrors[mirror.index.namespace])[mirror.patterns]
            if not held:
                del self._mirrors[mirror.index.namespace]
