"""One inference call: hold it to the context and token budgets, run it, and record it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import json
from msgspec.structs import astuple, replace

from hkos.abi.arguments import check_depth
from hkos.abi.chat import Prompt, Reply, Usage
from hkos.abi.errors import Invalid, KernelError, OverBudget
from hkos.abi.records import Inferred
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.calls import Count, Generate, Progress
from hkos_fastpath.gate.attachment import Attachment
from hkos_fastpath.gate.notes import Notes
from hkos_policies.problems import unknown
from hkos_policies.schema import Model

ROLES = ("system", "developer", "user", "assistant", "tool")

Emit = Callable[[str], None]


@dataclass(slots=True)
class _Flight:
    emit: Emit | None
    dispatched: bool = False
    tokens: int = 0
    text: list[str] = field(default_factory=list)


class Inferring:
    def __init__(
        self, router: Router, attachment: Attachment, notes: Notes, models: dict[str, Model]
    ) -> None:
        self._router, self._attachment, self._notes, self._models = (
            router,
            attachment,
            notes,
            models,
        )
        self._flights: dict[str, _Flight] = {}
        self._noted = asyncio.get_running_loop().create_future()
        self._noted.set_result(None)
        router.serve({Progress: self._progress}, to=["inference"])

    def resolve(self, asked_for: str) -> str:
        if asked_for in self._models:
            return asked_for
        if "default" not in self._models:
            raise Invalid(str(unknown("model", asked_for, self._models)))
        return "default"

    async def infer(
        self, call: str, task: Task, asked_for: str, prompt: Prompt, emit: Emit | None
    ) -> Reply:
        model, payloads = self.resolve(asked_for), _payloads(prompt)
        size = await self._router.call(Count(model, prompt))
        if task.context_tokens is not None and size > task.context_tokens:
            raise OverBudget(
                f"a prompt of {size} tokens is past this task's context budget of"
                f" {task.context_tokens}; shorten it"
            )
        leases = self._attachment.leases
        most = prompt.max_tokens or self._models[model].max_output_tokens
        least = prompt.max_tokens or 1
        lease, reserved = await leases.reserve(task, least=size + least, most=size + most)
        limited = any(limit.amount is not None for limit in task.limits["tokens"].values())
        if limited or not self._models[model].url:
            prompt = replace(prompt, max_tokens=reserved - size)
        flight = self._flights[call] = _Flight(emit)
        reply: Reply | None = None
        try:
            reply = await self._router.call(
                Generate(call, task.domain, task.priority, model, asked_for, prompt)
            )
        except KernelError:
            # A backend that fails before its first token has done no work.
            flight.dispatched = flight.tokens > 0
            raise
        finally:
            del self._flights[call]
            usage = reply.usage if reply else Usage(size, flight.tokens, estimated=True)
            worked = reply is not None or flight.dispatched
            leases.settle(lease, reserved=reserved, used=usage.total_tokens if worked else 0)
            if worked:
                said = (
                    reply.message
                    if reply
                    else {"role": "assistant", "content": "".join(flight.text)}
                )
                event = Inferred(model, reply.stop if reply else "cut", *astuple(usage))
                self._notes.add(event, call, task, **payloads, reply=[json.encode(said)])
        return reply

    def _progress(self, progress: Progress) -> asyncio.Future[None]:
        # Not a coroutine, since its sender does not wait.
        if flight := self._flights.get(progress.call):
            flight.dispatched, flight.tokens = True, progress.tokens
            flight.text.append(progress.text)
            if flight.emit and progress.text:
                flight.emit(progress.text)
        return self._noted


def _payloads(prompt: Prompt) -> dict[str, list[bytes]]:
    """The prompt for the log, message by message, so that a history is stored only once."""
    check_depth([prompt.messages, prompt.schema, [t.function.parameters for t in prompt.tools]])
    for n, message in enumerate(prompt.messages):
        if message.get("role") not in ROLES:
            raise Invalid(f"message {n} needs a role, one of: {', '.join(ROLES)}")
    try:
        parts = {"prompt": [json.encode(message) for message in prompt.messages]}
        parts["options"] = [json.encode(replace(prompt, messages=[], tools=[]))]
        return parts | ({"tools": [json.encode(prompt.tools)]} if prompt.tools else {})
    except TypeError as error:
        raise Invalid(f"a prompt must be JSON: {error}") from None
