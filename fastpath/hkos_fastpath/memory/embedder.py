"""Gets vectors from the inference service, and never lets a model that is away hold anybody up."""

import asyncio
import logging
import math
import time

from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos.abi.syscalls import PRIORITIES
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.inference.encoder.files import HOW_TO_INSTALL
from hkos_fastpath.memory import texts, vectors
from hkos_fastpath.memory.calls import Embed, Vectorize
from hkos_policies.schema import Memory

WRITE_S, QUERY_S, GIVE_UP_S, RETRY_S = 0.5, 3, 60, 2
LOW, NORMAL = PRIORITIES.index("low"), PRIORITIES.index("normal")
SLOW = "the embedding model is not answering in time"
UNRELATED = (
    "The kettle was left on the windowsill.",
    "Glaciers carve valleys over thousands of years.",
    "She tuned the violin before the rehearsal.",
    "The treaty was signed in the spring.",
    "Divide both sides of the equation by two.",
    "The referee stopped the match at half time.",
    "Moss grows on the north side of the wall.",
    "His coat has a button missing.",
)
"""They show how near a model puts a query to texts that have nothing to do with it."""


class Embedder:
    def __init__(self, router: Router, config: Memory, model: str) -> None:
        """`model` marks the vectors. It is empty if there can be none."""
        self._call, self._config, self.model = router.call, config, model
        # Not the kernel's own, which a shutdown waits for.
        self._background = Background()
        self._asked: dict[object, float] = {}
        """When each request began that is still out, oldest first."""
        self._unrelated: list[bytes] = []
        self._trouble, self._retry_at = "", 0.0 if model else math.inf
        if not config.vectors:
            self._trouble = "vectors are switched off under [memory]"
        elif not model:
            self._trouble = f"there is no embedding model; {HOW_TO_INSTALL}"
        elif not config.server:
            self._trouble = "the embedding model is loading"

    async def to_store(self, call: Embed) -> bytes | None:
        try:
            self._check(call.domain, WRITE_S)
            if text := texts.text_of(call.json, call.summary, texts.EMBEDDED_BYTES):
                made = await self._promptly(call.domain, self._config.text_prefix, [text], WRITE_S)
                return vectors.to_store(self.model, made[0])
        except (KernelError, ValueError, RecursionError):
            pass  # A value that is not JSON is for the write to refuse.
        return None

    async def query(self, domain: str, text: str) -> bytes:
        """Raises a `KernelError` that says why there is none."""
        self._check(domain, QUERY_S)
        return (await self._promptly(domain, self._config.query_prefix, [text], QUERY_S))[0]

    async def unrelated(self, domain: str) -> list[bytes]:
        if not self._unrelated:
            prefix = self._config.text_prefix
            self._unrelated = await self._promptly(domain, prefix, [*UNRELATED], QUERY_S)
        return self._unrelated

    async def at_leisure(self, domain: str, batch: list[str]) -> list[bytes | None]:
        """None for a text that the model refuses."""
        try:
            return [*await self._ask(domain, [self._config.text_prefix + t for t in batch], LOW)]
        except Invalid:
            if len(batch) == 1:
                return [None]
            return [(await self.at_leisure(domain, [text]))[0] for text in batch]

    def _check(self, domain: str, patience_s: float) -> None:
        now = time.monotonic()
        if self._trouble:
            if now >= self._retry_at:
                self._retry_at = math.inf
                self._background.start(self._probe(domain))
            raise Unavailable(self._trouble)
        # One caller has waited in vain already. The next need not, until that one is answered.
        if now - next(iter(self._asked.values()), now) >= patience_s * 0.9:
            raise Unavailable(SLOW)

    async def _promptly(
        self, domain: str, prefix: str, batch: list[str], patience_s: float
    ) -> list[bytes]:
        openings = [prefix + texts.opening(text) for text in batch]
        asking = self._background.start(self._ask(domain, openings, NORMAL))
        self._asked[asking] = time.monotonic()
        asking.add_done_callback(self._asked.pop)
        if not (await asyncio.wait([asking], timeout=patience_s))[0]:
            raise Unavailable(SLOW)
        return asking.result()

    async def _ask(self, domain: str, batch: list[str], priority: int) -> list[bytes]:
        try:
            async with asyncio.timeout(GIVE_UP_S):
                answer = await self._call(Vectorize(domain, batch, priority))
        except (Unavailable, TimeoutError) as error:
            if not self._trouble:
                self._fail(str(error) or SLOW)
            raise Unavailable(self._trouble) from None
        return list(map(vectors.quantised, answer))

    async def _probe(self, domain: str) -> None:
        try:
            await self._call(Vectorize(domain, ["ready"], NORMAL))
            self._trouble = ""
        except KernelError as error:
            self._fail(str(error))

    def _fail(self, why: str) -> None:
        if why != self._trouble:
            logging.warning("memory is searched by words alone: %s", why)
        self._trouble, self._retry_at = why, time.monotonic() + RETRY_S
