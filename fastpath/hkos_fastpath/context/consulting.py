"""The one call by which the gate reaches page tables. What serves it loads when first needed."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING

from hkos.router import Router
from hkos_fastpath.calls import ToContext
from hkos_fastpath.memory.cache import Cache

if TYPE_CHECKING:
    from hkos_fastpath.context.tables import Tables


class Consult(ToContext[bytes], frozen=True):
    """A `Request` of `requests.py`, answered with an `Outcome`. Both are encoded, so that a kernel
    with no contexts need not load their types."""

    request: bytes


class ContextService:
    def __init__(self, router: Router, cache: Cache) -> None:
        self._cache = cache
        router.serve({Consult: self.consult}, to=["gate"])

    async def consult(self, call: Consult) -> bytes:
        # A change that has begun is saved, even if its caller leaves.
        return await asyncio.shield(self._tables.serve(call.request))

    @cached_property
    def _tables(self) -> "Tables":
        from hkos_fastpath.context.tables import Tables

        return Tables(self._cache)
