"""The gate's model calls, answered from the tape. A reply goes through the real codecs."""

from itertools import count
from typing import cast

from msgspec import Raw, json

from hkos.abi import records as ev
from hkos.abi.chat import Reply, Stop, ToolCall, Usage
from hkos.abi.syscalls import LlmInfer
from hkos.rerun import streams
from hkos.rerun.player import Player
from hkos.rerun.steps import Call, Step
from hkos_fastpath.apis import APIS
from hkos_fastpath.apis.contract import Judge
from hkos_fastpath.apis.verdicts import judged
from hkos_fastpath.calls import Answer
from hkos_fastpath.gate import inferring, relaying
from hkos_fastpath.gate.entered import Entered


class Verdicts:
    """On the tool calls in replies. Nothing is judged again."""

    def __init__(self, player: Player) -> None:
        self._recorded = player.tape.verdicts
        self._held: list[Step] = []

    def judge(self, reply: Step) -> Judge:
        numbers = count(1)

        async def verdict(made: ToolCall) -> str | None:
            if step := self._recorded.get(f"{reply.record.call}.{next(numbers)}"):
                if step.held:
                    self._held.append(step)
            else:  # A call that was held already leaves no record.
                call = Call.of("call", made.name, args=[made.arguments.encode() or b"{}"])
                step = next((s for s in reversed(self._held) if s.call.matches(call)), None)
            return step.refusal.message if step and step.refusal else None

        return verdict


class Inferring(inferring.Inferring):
    def __init__(self, player: Player, verdicts: Verdicts) -> None:
        self._player, self._verdicts = player, verdicts

    async def llm_infer(self, entered: Entered, call: LlmInfer) -> Reply:
        came = Call.to_model(entered.resource, "", inferring.payloads_of(call.prompt))
        step = await self._player.play(entered.task.id, came)
        reply = _reply(step)
        if call.stream and (reply.text or reply.reasoning):
            entered.begun = True
            entered.emit(reply.text, reply.reasoning)
        await self._player.finish(step)
        return await judged(reply, self._verdicts.judge(step))


class Relaying(relaying.Relaying):
    def __init__(self, player: Player, verdicts: Verdicts) -> None:
        self._player, self._verdicts = player, verdicts

    async def relay(self, entered: Entered, passage: relaying.Passage) -> Answer:
        api, request = passage.api, passage.request
        came = Call.to_model(entered.resource, api, relaying.payloads_of(request))
        step = await self._player.play(entered.task.id, came)
        relay = passage.relay = APIS[api].relay(request, self._verdicts.judge(step))
        if request.stream and "reply" in step.payloads:
            for event in streams.events(api, step.payload("reply")):
                await passage.send(await relay.event(event))
        await self._player.finish(step)
        if "reply" not in step.payloads:
            return _servers_refusal(step)
        if request.stream:
            await passage.send(relay.end())
            return Answer(200, {}, None)
        return Answer(200, {}, await relay.whole(step.payload("reply")))

    async def aside(
        self, entered: Entered, path: str, headers: dict[str, str], body: bytes, size: int
    ) -> Answer:
        came = Call.to_model(entered.resource, path.lstrip("/"), {"prompt": [body]})
        step = await self._player.whole(entered.task.id, came)
        if "reply" not in step.payloads:
            return _servers_refusal(step)
        return Answer(200, {}, step.payload("reply"))


def provider_tools(step: Step) -> list[str]:
    """Those in its request, which the configuration must have allowed."""
    event, parts = step.record.event, step.payloads
    if not (isinstance(event, ev.Inferred) and event.api in APIS and parts):
        return []
    body = json.decode(step.payload("options"))
    body["input" if event.api == "responses" else "messages"] = list(map(Raw, parts["prompt"]))
    body["tools"] = Raw(step.payload("tools")) if "tools" in parts else None
    return APIS[event.api].parse(json.encode(body)).provider_tools


def _reply(step: Step) -> Reply:
    """As the model gave it. It is empty if the call was refused."""
    if not isinstance(work := step.record.event, ev.Inferred):
        return Reply("", [], "end", Usage(0, 0))
    said = json.decode(step.payload("reply"))
    return Reply(
        said["content"],
        [ToolCall(call["id"], **call["function"]) for call in said.get("tool_calls", ())],
        cast(Stop, work.stop),
        Usage(
            sum(each.prompt_tokens for each in step.rounds),
            sum(each.completion_tokens for each in step.rounds),
            sum(each.cached_tokens for each in step.rounds),
            any(each.estimated for each in step.rounds),
        ),
        said.get("reasoning_content", ""),
        said.get("reasoning_seal", ""),
    )


def _servers_refusal(step: Step) -> Answer:
    status = cast(ev.Refused, step.record.event).code
    return Answer(int(status), {}, json.decode(step.payload("reason"), type=str).encode())
