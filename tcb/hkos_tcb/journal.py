"""How a decision becomes a fact: it is applied, and takes its place in the log.

Nothing may be awaited between a `decide` and its `commit`. That one rule is what makes a check
and its debit atomic in every mode.
"""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec import json
from msgspec.structs import replace

from hkos.abi import core
from hkos.abi.errors import Refusal
from hkos.abi.records import AnyEvent, Record, Refused, Sealed, record
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_tcb.invariant import Halt


class Journal:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.machines: list[Callable[[Record], None]] = []
        """The `apply` of each state machine in this process."""

    def apply(self, fact: Record) -> None:
        for apply in self.machines:
            apply(fact)

    async def commit(self, fact: Record, *, durable: bool = True) -> None:
        try:
            self.apply(fact)
            await self._router.call(core.Append(fact, durable))
        except Exception as error:
            raise Halt(f"memory and the log have parted: {error!r}") from error

    async def record(
        self,
        event: AnyEvent,
        call: str = "",
        task: Task | None = None,
        sealed: Sealed | None = None,
        uid: int | None = None,
    ) -> None:
        await self.commit(record(event, call, task, sealed or {}, time.time_ns(), uid))

    async def seal(self, slot: int | None, **payloads: bytes) -> tuple[int, Sealed]:
        return await self._router.call(core.Seal(slot, {k: [v] for k, v in payloads.items()}))

    async def refuse(
        self, why: Refusal, what: tuple[Any, ...], call: str, task: Task | None, **payloads: bytes
    ) -> NoReturn:
        """Record a refusal, and raise it. `what` is the fields of a `Refused`, but for its code."""
        slot = task.slot if task else core.HOST_SLOT
        fact = record(
            Refused(what[0], what[1], why.code, *what[2:]), call, task, {}, time.time_ns()
        )
        parts = {k: [v] for k, v in (payloads | {"reason": json.encode(why.message)}).items()}
        await self._router.call(core.Notes([core.Note(fact, slot, parts)]))
        raise replace(why, recorded=True).error()
