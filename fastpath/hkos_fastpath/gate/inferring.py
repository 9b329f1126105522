"""A model call in the internal form: the SDK's, and any that an HTTP door had to translate."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec import json
from msgspec.structs import replace

from hkos.abi.arguments import check_depth
from hkos.abi.chat import Prompt, Reply, Usage
from hkos.abi.core import Payloads
from hkos.abi.errors import Invalid, KernelError
from hkos.abi.records import Inferred
from hkos.abi.syscalls import LlmInfer
from hkos.router import Router
from hkos_fastpath.apis.verdicts import judged
from hkos_fastpath.calls import CUT_OFF, Count, Generate
from hkos_fastpath.gate.entered import Entered, ignore
from hkos_fastpath.gate.judging import Judging
from hkos_fastpath.gate.metering import Flight, Metering
from hkos_fastpath.gate.table import Table
from hkos_fastpath.inference.backend import estimate_tokens

if TYPE_CHECKING:
    from hkos_fastpath.gate.paging.translated import Translated

ROLES = ("system", "developer", "user", "assistant", "tool")
TEMPLATE_TOKENS = 2048
"""More than any chat template adds of its own."""


class Inferring:
    def __init__(self, router: Router, table: Table, metering: Metering, judging: Judging) -> None:
        self._call, self._table = router.call, table
        self._metering, self._judging = metering, judging

    async def llm_infer(self, entered: Entered, call: LlmInfer) -> Reply:
        if not call.stream:
            entered.emit = ignore
        with self._table.while_alive(entered.task):
            reply = await self._generate(entered, call)
        return await judged(reply, self._judging.judge(entered)) if reply.tool_calls else reply

    async def count(self, entered: Entered, prompt: Prompt) -> int:
        return await self._call(Count(entered.task.domain, entered.resource, prompt))

    async def _generate(self, entered: Entered, call: LlmInfer) -> Reply:
        payloads = payloads_of(call.prompt)
        await self._judging.see_prompt(entered, payloads["prompt"])
        if entered.task.context_tokens:
            return await self._paging.infer(entered, call, payloads)
        return await self.round(entered, call, payloads)

    @cached_property
    def _paging(self) -> "Translated":
        from hkos_fastpath.gate.paging.memos import Memos
        from hkos_fastpath.gate.paging.translated import Translated

        memos = Memos().following(self._table)
        return Translated(self.round, self.count, self._judging.config, memos)

    async def round(
        self,
        entered: Entered,
        call: LlmInfer,
        payloads: Payloads,
        told: Callable[[Reply], Reply] | None = None,
    ) -> Reply:
        """Send one prompt, metered and recorded. Provenance must have seen what it holds."""
        task, model, prompt = entered.task, entered.resource, call.prompt
        served = self._metering.models[model]
        name = (served.model or call.model) if served.url else ""
        flight = await self._reserve(entered, prompt, payloads)
        prompt = replace(prompt, max_tokens=prompt.max_tokens or flight.max_tokens)
        reply: Reply | None = None
        try:
            reply = await self._call(
                Generate(
                    entered.id,
                    entered.author.id,
                    task.domain,
                    task.priority,
                    model,
                    name,
                    prompt,
                    call.stream,
                )
            )
            return reply
        except KernelError as error:
            # A backend that refuses, or is never reached, has done no work.
            flight.dispatched = flight.tokens > 0 or error.id == CUT_OFF
            raise
        finally:
            so_far = Reply(
                "".join(flight.text), [], "end", Usage(flight.size, flight.tokens, estimated=True)
            )
            used = (reply or so_far).usage
            work = Inferred(
                model,
                reply.stop if reply else "cut",
                used.prompt_tokens,
                used.completion_tokens,
                used.cached_tokens,
                used.estimated,
            )
            payloads["reply"] = [json.encode((reply or so_far).message)]
            if told:  # The agent gets one reply for all the rounds.
                payloads["said"] = payloads["reply"]
                payloads["reply"] = [json.encode(told(reply or so_far).message)]
            self._judging.see_reply(entered, payloads["reply"][0])
            self._metering.settle(flight, work if reply or flight.dispatched else None, payloads)

    async def _reserve(self, entered: Entered, prompt: Prompt, parts: Payloads) -> Flight:
        metering, count = self._metering, partial(self.count, entered, prompt)
        if metering.models[entered.resource].url:
            return await metering.reserve(entered, await count(), prompt.max_tokens)
        # The engine counts only between its steps. No token is shorter than a byte.
        size_bytes = sum(len(part) for kind in parts.values() for part in kind)
        guess, bound = estimate_tokens(size_bytes), 2 * size_bytes + TEMPLATE_TOKENS
        return await metering.reserve_ahead(
            entered, prompt.max_tokens, count, guess=guess, bound=bound
        )


def payloads_of(prompt: Prompt) -> dict[str, list[bytes]]:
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
