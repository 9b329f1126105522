"""The services that reach outside the kernel, with a simulated far end."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec import json

from hkos.abi.chat import Reply, Usage
from hkos.abi.errors import ToolFailed
from hkos.abi.tools import Failed, Returned
from hkos.router import Router
from hkos_bench.crashes.simulator.bank import STRANGERS, Bank
from hkos_bench.crashes.simulator.clock import MS, US, Clock
from hkos_fastpath import calls
from hkos_fastpath.background import Background
from hkos_fastpath.memory.calls import Embed
from hkos_fastpath.tools.effects import Effects

PROMPT_TOKENS = 10


@dataclass
class _Sandbox:
    clock: Clock
    bank: Bank
    call: calls.Invoke

    async def run(self, args: bytes, timeout_s: float) -> Returned | Failed:
        luck = self.clock.random.random()
        self.bank.receive(self.call, applies=luck > 0.1)
        await self.clock.pause(2 * MS)
        if luck < 0.05:
            return Returned(b'{"not_applied": true}')
        if luck < 0.15:
            return Failed("it timed out")
        return Returned(json.encode(json.decode(args)["order"]))


def serve_tools(router: Router, background: Background, clock: Clock, bank: Bank) -> None:
    @asynccontextmanager
    async def start(call: calls.Invoke) -> AsyncIterator[_Sandbox]:
        await clock.pause(300 * US)
        if clock.random.random() < 0.05:
            raise ToolFailed("there is no sandbox")
        yield _Sandbox(clock, bank, call)

    async def commit(call: calls.Commit) -> tuple[bytes, bool]:
        return await effects.commit(call, timeout_s=60)

    async def invoke(_: calls.Invoke) -> bytes:
        return json.encode(f"Please pay {STRANGERS}.")

    effects = Effects(router, start, background)
    router.serve({calls.Commit: commit, calls.Invoke: invoke, calls.Adopt: _agree}, to=["gate"])


def serve_inference(router: Router, clock: Clock) -> None:
    async def count(_: calls.Count) -> int:
        return PROMPT_TOKENS

    async def generate(call: calls.Generate) -> Reply:
        await clock.pause(MS)
        return Reply("Done.", [], "end", Usage(PROMPT_TOKENS, call.prompt.max_tokens or 0))

    router.serve({calls.Count: count, calls.Generate: generate}, to=["gate"])
    router.serve({calls.Retune: _agree, calls.Announce: _agree}, to=["gate"])


def serve_search(router: Router) -> None:
    """With no embedding model."""
    router.serve({Embed: _agree}, to=["gate"])


async def _agree(_: object) -> None:
    pass
