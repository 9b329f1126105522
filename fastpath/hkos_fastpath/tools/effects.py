"""The life of an irreversible effect, as the fast path walks it.

    reserve -> start the tool -> dispatch (on disk) -> send the arguments -> settle (on disk)

Up to the arguments, any failure means that nothing happened. After them, only the tool's own word
can say so, and every other failure leaves the effect in doubt. A tool that started last time, and
has no queue, is dispatched as it is reserved, which saves a trip to the core.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol
from weakref import WeakValueDictionary

from msgspec import json

from hkos.abi import core
from hkos.abi.errors import InDoubt, KernelError, ToolFailed, Unavailable
from hkos.abi.records import Outcome
from hkos.abi.tools import Failed, Returned, why_not_applied
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.calls import Commit, Invoke

SETTLE_TRIES = 3
MAX_RUSHED = 8


class Started(Protocol):
    async def run(self, args: bytes, timeout_s: float) -> Returned | Failed: ...


Start = Callable[[Invoke], AbstractAsyncContextManager[Started]]


class Effects:
    def __init__(self, router: Router, start: Start, background: Background) -> None:
        self._router, self._start, self._background = router, start, background
        self._running: set[str] = set()
        self._warm: set[tuple[str, str]] = set()
        self._keys = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._reached = False
        router.watchers.append(self._on_change)

    async def commit(self, call: Commit, timeout_s: float) -> tuple[bytes, bool]:
        # A caller that leaves does not stop an effect halfway. Its retry gets the result.
        return await asyncio.shield(self._background.start(self._in_turn(call, timeout_s)))

    async def _in_turn(self, commit: Commit, timeout_s: float) -> tuple[bytes, bool]:
        id = commit.invoke.call
        async with self._keys.setdefault((commit.agent, commit.key or id), asyncio.Lock()):
            self._running.add(id)
            try:
                return await self._walk(commit, timeout_s)
            finally:
                self._running.remove(id)

    async def _walk(self, commit: Commit, timeout_s: float) -> tuple[bytes, bool]:
        call = commit.invoke
        terms = call.call, call.task, call.tool, call.args, commit.key
        place = call.domain, call.tool
        rushed = place in self._warm and len(self._running) <= MAX_RUSHED
        try:
            first = await self._router.call(
                (core.Rush if rushed else core.Reserve)(*terms, commit.case)
            )
        except KernelError as error:
            if not error.recorded:
                # The core may have taken the reservation, and then failed or lost its answer.
                self._background.start(self._settle(call, "not_applied", json.encode(str(error))))
            raise
        if first is not None:
            return first, True
        try:
            async with self._start(call) as tool:
                self._warm.add(place)
                if not rushed:
                    await self._router.call(core.Dispatch(*terms))
                outcome, result, why = _read(await tool.run(call.args, timeout_s))
        except KernelError as error:
            self._warm.discard(place)
            error.recorded = await self._settle(call, "not_applied", json.encode(str(error)))
            raise
        if not await self._settle(call, outcome, result):
            outcome, why = "in_doubt", "the core was away when it ended"
        if outcome == "committed":
            return result, False
        raise failure(call.tool, call.call, outcome, why)

    async def _settle(self, call: Invoke, outcome: Outcome, result: bytes) -> bool:
        for _ in range(SETTLE_TRIES):
            with suppress(Unavailable):
                await self._router.call(core.Settle(call.call, outcome, result))
                return True
        return False

    def _on_change(self) -> None:
        was, self._reached = self._reached, self._router.reaches("admission")
        if self._reached and not was:
            self._background.start(self._abandon_the_rest())

    async def _abandon_the_rest(self) -> None:
        await self._router.call(core.Abandon(list(self._running)))


def failure(tool: str, effect: str, outcome: Outcome, why: str) -> KernelError:
    """What the caller is told of an effect that was settled, and not as committed."""
    if outcome == "not_applied":
        return ToolFailed(f"{tool} was not applied: {why}", recorded=True)
    advice = "It stays charged and is not run again; see hkos effects"
    return InDoubt(f"{tool} (effect {effect}) is in doubt: {why}. {advice}", effect, True)


def _read(result: Returned | Failed) -> tuple[Outcome, bytes, str]:
    """The outcome, what to record of it, and why if it is not a success."""
    if isinstance(result, Failed):
        why = result.reason[:2000]
        return "in_doubt" if result.began else "not_applied", json.encode(why), why
    if reason := why_not_applied(result.json):
        return "not_applied", result.json, reason[:2000]
    return "committed", result.json, ""
