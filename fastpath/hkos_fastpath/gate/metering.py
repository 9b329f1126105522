"""Every call to a model: held to the context and token budgets, followed, settled and recorded."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from hkos.abi.core import Payloads
from hkos.abi.errors import Invalid, KernelError, OverBudget
from hkos.abi.records import Inferred
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.calls import Progress
from hkos_fastpath.gate.attachment import Attachment
from hkos_fastpath.gate.entered import Entered, ignore
from hkos_fastpath.gate.leases import Lease, Leases
from hkos_fastpath.notes import Notes
from hkos_policies.problems import unknown
from hkos_policies.schema import Model

MAX_NAME_CHARS = 512

Count = Callable[[], Awaitable[int]]


@dataclass(slots=True)
class Flight:
    """One call, from its reservation to its settlement."""

    entered: Entered
    leases: Leases
    lease: Lease
    reserved: int
    max_tokens: int | None
    """The limit to put on a request that set none, if it needs one."""
    size: int
    """Its prompt's tokens."""
    counting: asyncio.Task[None] | None = None
    dispatched: bool = False
    dispatched_at: float = 0
    tokens: int = 0
    text: list[str] = field(default_factory=list)


class Metering:
    def __init__(
        self, router: Router, attachment: Attachment, notes: Notes, models: dict[str, Model]
    ) -> None:
        self._attachment, self._notes, self.models = attachment, notes, models
        self._flights: dict[str, Flight] = {}
        self._counts: set[asyncio.Task[None]] = set()
        self._noted = asyncio.get_running_loop().create_future()
        self._noted.set_result(None)
        router.serve({Progress: self._progress}, to=["inference"])

    def resolve(self, asked_for: str) -> str:
        if asked_for in self.models:
            return asked_for
        if len(asked_for) > MAX_NAME_CHARS:
            raise Invalid(f"a model's name may have {MAX_NAME_CHARS} characters")
        if "default" not in self.models:
            raise Invalid(str(unknown("model", asked_for, self.models)))
        return "default"

    async def reserve(
        self, entered: Entered, size: int, max_tokens: int | None, choices: int = 1
    ) -> Flight:
        """For a prompt of `size` tokens. Whatever happens next, call `settle`."""
        task, model, leases = entered.task, self.models[entered.resource], self._attachment.leases
        if task.context_tokens is not None and size > task.context_tokens and max_tokens != 0:
            raise OverBudget(
                f"a prompt of {size} tokens is past this task's context budget of"
                f" {task.context_tokens}; shorten it"
            )
        least = size + (1 if max_tokens is None else max_tokens) * choices
        most = size + (model.max_output_tokens if max_tokens is None else max_tokens) * choices
        # Near a budget, no verdict may rest on what other calls have reserved to be safe.
        while self._counts:
            with suppress(OverBudget):
                lease, reserved = await leases.reserve(task, least=most, most=most)
                break
            if self._counts:
                await asyncio.wait(self._counts)
        else:
            lease, reserved = await leases.reserve(task, least=least, most=most)
        clamp = None
        if max_tokens is None and _needs_limit(task, model):
            clamp = (reserved - size) // choices
        flight = self._flights[entered.id] = Flight(entered, leases, lease, reserved, clamp, size)
        return flight

    async def reserve_ahead(
        self, entered: Entered, max_tokens: int | None, count: Count, *, guess: int, bound: int
    ) -> Flight:
        """As `reserve`, but if even `bound` tokens would pass, the call waits for no count.

        Until that comes, its size is the `guess`.
        """
        task, model, leases = entered.task, self.models[entered.resource], self._attachment.leases
        if task.context_tokens is None or bound <= task.context_tokens:
            output = max_tokens or model.max_output_tokens
            with suppress(OverBudget):
                lease, most = await leases.reserve(task, least=bound + output, most=bound + output)
                flight = Flight(entered, leases, lease, most, output, guess)
                self._flights[entered.id] = flight
                flight.counting = asyncio.create_task(_tighten(flight, bound, count))
                flight.counting.add_done_callback(self._counts.discard)
                self._counts.add(flight.counting)
                return flight
        return await self.reserve(entered, await count(), max_tokens)

    def settle(self, flight: Flight, work: Inferred | None, payloads: Payloads) -> None:
        """With no `work`, the model did none, and nothing is charged."""
        entered = flight.entered
        del self._flights[entered.id]
        if flight.counting:
            flight.counting.cancel()
        used = work.prompt_tokens + work.completion_tokens if work else 0
        flight.leases.settle(flight.lease, reserved=flight.reserved, used=used)
        if work:
            work = replace(work, took_ms=entered.took_ms)
            self._notes.add(work, entered.id, entered.author, **payloads)

    def _progress(self, progress: Progress) -> asyncio.Future[None]:
        # Not a coroutine, since its sender does not wait.
        if flight := self._flights.get(progress.call):
            flight.dispatched, flight.tokens = True, progress.tokens
            flight.dispatched_at = flight.dispatched_at or time.monotonic()
            if progress.text or progress.reasoning:
                flight.text.append(progress.text)
                flight.entered.begun |= flight.entered.emit is not ignore
                flight.entered.emit(progress.text, progress.reasoning)
        return self._noted


async def _tighten(flight: Flight, bound: int, count: Count) -> None:
    # A prompt that cannot be counted cannot be run either, and its call says why.
    with suppress(KernelError):
        flight.size = await count()
        flight.reserved -= (spare := max(0, bound - flight.size))
        flight.leases.settle(flight.lease, reserved=spare, used=0)


def budgeted(task: Task) -> bool:
    return any(limit.amount is not None for limit in task.limits["tokens"].values())


def _needs_limit(task: Task, model: Model) -> bool:
    """Under a budget, always. A Messages server insists on one, and the engine has no default."""
    return budgeted(task) or not model.url or model.api == "messages"
