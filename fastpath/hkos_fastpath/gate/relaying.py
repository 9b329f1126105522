"""A model call that goes on intact, because its backend speaks the caller's API."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import DecodeError, Struct, json

from hkos.abi.core import Payloads
from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos.abi.records import Inferred, Refused
from hkos.router import Router
from hkos_fastpath.apis import APIS
from hkos_fastpath.apis.contract import Outcome, Relay, Request
from hkos_fastpath.apis.replies import counts
from hkos_fastpath.calls import CUT_OFF, Answer, Events, Pass
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.judging import Judging
from hkos_fastpath.gate.metering import Flight, Metering, budgeted
from hkos_fastpath.gate.table import Table
from hkos_fastpath.inference.backend import estimate_tokens

if TYPE_CHECKING:
    from hkos_fastpath.gate.paging.relayed import Relayed

PRESUMED_TOKENS_PER_S = 100
MAX_REFUSAL_BYTES = 64 << 10
_VENDORS_LIMITS = {"n_predict", "n_cmpl", "best_of", "max_new_tokens", "num_predict"}
UNCOUNTED = {
    "chat": _VENDORS_LIMITS,
    "responses": _VENDORS_LIMITS | {"n", "max_tokens", "max_completion_tokens"},
    "messages": _VENDORS_LIMITS | {"n", "max_completion_tokens"},
}
"""Fields by which some servers would write more than the API's own limit, which is reserved."""


@dataclass(slots=True)
class Passage:
    """A request to relay, and where its stream goes."""

    api: str
    request: Request
    headers: dict[str, str]
    send: Callable[[bytes], Awaitable[None]]
    relay: Relay | None = None
    """Set once the request is on its way."""


class _Usage(Struct):
    prompt_tokens: int | None = None


class _Embedded(Struct):
    usage: _Usage | None = None


class Relaying:
    def __init__(self, router: Router, table: Table, metering: Metering, judging: Judging) -> None:
        self._call = router.call
        self._table = table
        self._metering = metering
        self._judging = judging
        self._streams: dict[str, Passage] = {}
        router.serve({Events: self._events}, to=["inference"])

    async def relay(self, entered: Entered, passage: Passage) -> Answer:
        request = passage.request
        if (named := UNCOUNTED[passage.api] & request.fields.keys()) and budgeted(entered.task):
            raise Invalid(
                f"`{min(named)}` is refused under a token budget; use this API's own limit"
            )
        payloads = payloads_of(request)
        entered.begun = hosted = bool(request.provider_tools)
        await self._judging.see_prompt(entered, request.history, request.system, hosted=hosted)
        judge = self._judging.judge(entered, (passage.api, payloads))
        relay = passage.relay = APIS[passage.api].relay(request, judge)
        go = self._paging.relay if entered.task.context_tokens else self._exchange
        return await go(entered, passage, relay, payloads)

    @cached_property
    def _paging(self) -> "Relayed":
        from hkos_fastpath.gate.paging.memos import Memos
        from hkos_fastpath.gate.paging.relayed import Relayed

        return Relayed(self._exchange, self._judging.config, Memos().following(self._table))

    async def _exchange(
        self, entered: Entered, passage: Passage, relay: Relay, payloads: Payloads
    ) -> Answer:
        request = passage.request
        with self._table.while_alive(entered.task):
            flight = await self._metering.reserve(
                entered, request.prompt_tokens, request.max_tokens, request.choices
            )
            passage.relay = relay
            self._streams[entered.id], answer = passage, None
            try:
                answer = await self._call(self._pass(flight, passage))
                flight.dispatched = answer.status == 200
                if answer.body is None:
                    await passage.send(relay.end())
                elif answer.status == 200:
                    if request.stream:  # Its client would read no event, and see no error.
                        raise Unavailable("the model server did not stream, though asked to")
                    return Answer(200, answer.headers, await relay.whole(answer.body))
                else:
                    self._note_refusal(entered, passage.api, answer, payloads)
                return answer
            except KernelError as error:
                flight.dispatched &= answer is not None or error.id == CUT_OFF
                raise
            finally:
                del self._streams[entered.id]
                came = relay.outcome()
                payloads["reply"] = [came.said]
                if came.round is not None:
                    payloads["said"] = [came.round]
                self._judging.see_reply(entered, came.said)
                self._metering.settle(flight, _work(flight, passage, came), payloads)

    async def aside(
        self, entered: Entered, path: str, headers: dict[str, str], body: bytes, size: int
    ) -> Answer:
        """A call that generates nothing: embeddings, of about `size` tokens, or a free count."""
        task, answer, used = entered.task, None, None
        payloads: Payloads = {"prompt": [body]}
        with self._table.while_alive(task):
            flight = await self._metering.reserve(entered, size, 0)
            try:
                answer = await self._call(
                    Pass(
                        entered.id,
                        entered.author.id,
                        task.domain,
                        task.priority,
                        entered.resource,
                        path,
                        headers,
                        body,
                    )
                )
                flight.dispatched = answer.status == 200
                if flight.dispatched and answer.body:
                    payloads["reply"], used = [answer.body], _prompt_tokens(answer.body)
                elif not flight.dispatched:
                    self._note_refusal(entered, path.lstrip("/"), answer, payloads)
                return answer
            except KernelError as error:
                flight.dispatched &= error.id == CUT_OFF
                raise
            finally:
                stop, guessed = "end" if answer else "cut", bool(size and not used)
                work = Inferred(
                    entered.resource, stop, used or size, 0, 0, guessed, path.lstrip("/")
                )
                self._metering.settle(flight, work if flight.dispatched else None, payloads)

    def _note_refusal(self, entered: Entered, api: str, answer: Answer, asked: Payloads) -> None:
        """The server did no work, but it saw the prompt, and the agent will see its answer."""
        event = Refused(f"relay {api}", entered.resource, str(answer.status))
        reason = json.encode((answer.body or b"")[:MAX_REFUSAL_BYTES].decode(errors="replace"))
        self._judging.notes.add(event, entered.id, entered.author, reason=[reason], **asked)

    def _pass(self, flight: Flight, passage: Passage) -> Pass:
        entered, api, request = flight.entered, APIS[passage.api], passage.request
        name = self._metering.models[entered.resource].model or request.model
        return Pass(
            entered.id,
            entered.author.id,
            entered.task.domain,
            entered.task.priority,
            entered.resource,
            api.PATH,
            passage.headers,
            body=api.forward(request, name, flight.max_tokens),
            text=b"".join(
                [name.encode(), request.tools or b"", request.system or b"", *request.history]
            ),
            stream=request.stream,
            limit_is_ours=flight.max_tokens is not None,
            deterministic=bytes(request.fields.get("temperature", b"")) in (b"0", b"0.0"),
            acts=bool(request.provider_tools),
        )

    async def _events(self, call: Events) -> None:
        passage = self._streams.get(call.call)
        if passage and passage.relay:
            await passage.send(b"".join([await passage.relay.event(data) for data in call.events]))


def payloads_of(request: Request) -> Payloads:
    payloads = {"prompt": request.history, "options": [json.encode(request.fields)]}
    if request.tools:
        payloads["tools"] = [request.tools]
    return payloads


def _work(flight: Flight, passage: Passage, came: Outcome) -> Inferred | None:
    """What to charge. A backend that refuses, or is never reached, has done no work."""
    if not (flight.dispatched or came.output_bytes or came.prompt_tokens):
        return None
    read, written = came.prompt_tokens, came.completion_tokens
    if estimated := came.stop == "cut" or not (read and written):
        written = max(written or 0, estimate_tokens(came.output_bytes))
    if came.stop == "cut" and not passage.request.stream:
        # Nothing of it was seen, so only the time says how much was written.
        worked = int((time.monotonic() - flight.dispatched_at) * PRESUMED_TOKENS_PER_S)
        written = max(written or 0, min(worked, flight.reserved - passage.request.prompt_tokens))
    read = read or passage.request.prompt_tokens
    return Inferred(
        flight.entered.resource, came.stop, read, written or 0, 0, estimated, passage.api
    )


def _prompt_tokens(body: bytes) -> int | None:
    try:
        usage = json.decode(body, type=_Embedded).usage
    except (DecodeError, RecursionError):
        return None
    return counts(usage.prompt_tokens, None)[0] if usage else None
