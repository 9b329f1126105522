"""Takes the calls of search. What serves them is loaded by the first that comes."""

import asyncio
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from hkos.abi.errors import Invalid
from hkos.router import Router
from hkos_fastpath.memory.cache import Cache
from hkos_fastpath.memory.calls import MAX_HITS, MAX_QUERY_CHARS, Embed, Found, Search
from hkos_fastpath.settings import Settings

if TYPE_CHECKING:
    from hkos_fastpath.memory.embedder import Embedder
    from hkos_fastpath.memory.searching import Searching


class SearchService:
    def __init__(self, router: Router, cache: Cache, settings: Settings) -> None:
        self._router, self._cache, self._settings = router, cache, settings
        self._loaded = False
        router.serve({Search: self.search, Embed: self.embed}, to=["gate"])

    async def search(self, call: Search) -> Found:
        if not 1 <= call.k <= MAX_HITS:
            raise Invalid(f"a search gives from 1 to {MAX_HITS} results, not {call.k}")
        if len(call.query) > MAX_QUERY_CHARS or not call.query.strip():
            raise Invalid(f"a query is some text, of up to {MAX_QUERY_CHARS} characters")
        if not self._loaded:  # Its libraries take too long to load on the event loop.
            await asyncio.to_thread(import_module, "hkos_fastpath.memory.searching")
            self._loaded = True
        return await self._searching.search(call)

    async def embed(self, call: Embed) -> bytes | None:
        return await self._embedder.to_store(call)

    @cached_property
    def _embedder(self) -> "Embedder":
        from hkos_fastpath.memory.embedder import Embedder

        return Embedder(self._router, self._settings.config.memory, self._settings.embedder)

    @cached_property
    def _searching(self) -> "Searching":
        from hkos_fastpath.memory.searching import Searching

        budget_bytes = self._settings.config.memory.index_mb << 20
        searching = Searching(self._router, self._embedder, budget_bytes)
        self._cache.watchers.append(searching.watch)
        return searching
