"""The rounds of a call in the internal form: the SDK's, and any that a door had to translate."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec import json
from msgspec.structs import replace

from hkos.abi.chat import Function, Prompt, Reply, ToolSpec, Usage
from hkos.abi.core import Payloads
from hkos.abi.errors import KernelError, OverBudget
from hkos.abi.syscalls import LlmInfer
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.chat import BETWEEN_ROUNDS, Chat
from hkos_fastpath.apis.paging.dialect import Told
from hkos_fastpath.apis.turns import TOOL_CHOICES
from hkos_fastpath.context.trimming import DESCRIPTION, PARAMETERS
from hkos_fastpath.gate.entered import Emit, Entered, ignore
from hkos_fastpath.gate.paging.memos import Memos
from hkos_fastpath.gate.paging.window import Window, free_name, note
from hkos_fastpath.inference.backend import estimate_prompt
from hkos_policies.schema import Config


class Round(Protocol):
    """Sends one prompt, and meters and records it. `told` makes the agent's reply of its own."""

    def __call__(
        self,
        entered: Entered,
        call: LlmInfer,
        payloads: Payloads,
        told: Callable[[Reply], Reply] | None = None,
        /,
    ) -> Awaitable[Reply]: ...


@dataclass(slots=True)
class Translated:
    round: Round
    count: Callable[[Entered, Prompt], Awaitable[int]]
    config: Config
    memos: Memos

    async def infer(self, entered: Entered, call: LlmInfer, payloads: Payloads) -> Reply:
        asked, emit = call.prompt, entered.emit

        async def fits() -> bool:
            return await self.count(entered, asked) <= (entered.task.context_tokens or 0)

        has_results = any(message["role"] == "tool" for message in asked.messages)
        if not asked.tools and (not has_results or await fits()):
            return await self.round(entered, call, payloads)
        tool = free_name([*payloads.get("tools", ()), *payloads["prompt"]])
        window = Window(entered, Chat(), asked.messages, tool, self.memos, self.config)
        whole = _Whole(tool, emit)
        while True:
            try:
                messages = await window.fit(
                    lambda items: estimate_prompt(_around(asked, items, window)),
                    lambda items: self.count(entered, _around(asked, items, window)),
                )
            except OverBudget:
                if window.rounds or not await fits():
                    raise
                # There is room for the prompt, but not for one more tool.
                return await self.round(entered, call, payloads)
            shown = _around(asked, messages, window)
            offered = {"tools": shown.tools, "tool_choice": shown.tool_choice}
            note(payloads, list(map(json.encode, messages)), offered)
            # A remark before a page-in would spoil a text that must be JSON.
            whole.begin(quiet=window.wary and asked.schema is not None)
            entered.emit = ignore if emit is ignore else whole.emit
            try:
                own = await self.round(entered, replace(call, prompt=shown), payloads, whole.ending)
            except KernelError as refusal:
                if window.gives_way(str(refusal)):
                    continue
                raise
            finally:
                entered.emit = emit
            window.keep([own.message], over := whole.is_ended_by(own), whole.told(own))
            if over:
                return whole.finish(own)
            whole.add(own)


def _around(asked: Prompt, messages: list[Json], window: Window) -> Prompt:
    """The agent's prompt with these messages. The model may page in, whatever else it may do."""
    spec, choice = ToolSpec(Function(window.tool, DESCRIPTION, PARAMETERS)), asked.tool_choice
    prompt = replace(asked, messages=messages)
    if window.closed:
        return prompt if asked.tools else replace(prompt, tools=[spec], tool_choice="none")
    if window.wary and (choice == "none" or not asked.tools):
        return replace(prompt, tools=[spec], tool_choice="auto")
    named = [tool for tool in asked.tools if tool.function.name == choice]
    if window.wary and named and choice not in TOOL_CHOICES:
        tools = [*named, spec]
        return replace(prompt, tools=tools, tool_choice="required", parallel_tool_calls=False)
    return replace(prompt, tools=[*asked.tools, spec])


class _Whole:
    """The agent's reply. Of the rounds before the last, it has only what was streamed."""

    def __init__(self, tool: str, emit: Emit) -> None:
        self._tool, self._emit = tool, emit
        self._text = self._reasoning = self._seal = ""
        self._usage = Usage(0, 0)

    def begin(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._texts: list[str] = []
        self._thoughts: list[str] = []

    def emit(self, text: str, reasoning: str = "") -> None:
        text = _going_on(self._text, self._texts, "" if self._quiet else text)
        reasoning = _going_on(self._reasoning, self._thoughts, reasoning)
        if text or reasoning:
            self._emit(text, reasoning)

    def is_ended_by(self, own: Reply) -> bool:
        return {call.name for call in own.tool_calls} != {self._tool}

    def add(self, own: Reply) -> None:
        so_far = self.ending(own)
        self._text += "".join(self._texts)
        self._reasoning += "".join(self._thoughts)
        self._seal, self._usage = so_far.seal, so_far.usage

    def ending(self, own: Reply) -> Reply:
        """The reply, were `own` its last round."""
        one, other = self._usage, own.usage
        usage = Usage(
            one.prompt_tokens + other.prompt_tokens,
            one.completion_tokens + other.completion_tokens,
            one.cached_tokens + other.cached_tokens,
            one.estimated or other.estimated,
            one.reasoning_tokens + other.reasoning_tokens,
        )
        if self.is_ended_by(own):
            text = _joined(self._text, own.text)
            reasoning = _joined(self._reasoning, own.reasoning)
        else:
            text = self._text + "".join(self._texts)
            reasoning = self._reasoning + "".join(self._thoughts)
        calls = [call for call in own.tool_calls if call.name != self._tool]
        # A model that thinks once in a turn must get that thinking back with the turn's calls.
        return Reply(text, calls, own.stop, usage, reasoning, own.seal or self._seal)

    def finish(self, own: Reply) -> Reply:
        if self._quiet:
            self._quiet = False
            self.emit(own.text)
        return self.ending(own)

    def told(self, own: Reply) -> Told:
        earlier = {
            "content": _joined(self._text, own.text).removesuffix(own.text),
            "reasoning_content": _joined(self._reasoning, own.reasoning).removesuffix(
                own.reasoning
            ),
            "reasoning_seal": "" if own.seal else self._seal,
        }
        return [(name, text) for name, text in earlier.items() if text]


def _joined(earlier: str, more: str) -> str:
    return earlier + BETWEEN_ROUNDS * bool(earlier and more) + more


def _going_on(earlier: str, sent: list[str], more: str) -> str:
    """What to send for `more`, which is added to what this round has `sent`."""
    if more:
        sent.append(more := more if sent else _joined(earlier, more).removeprefix(earlier))
    return more
