"""The rounds of a call whose backend speaks the caller's API."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import Raw, json
from msgspec.structs import replace

from hkos.abi.arguments import check_depth
from hkos.abi.core import Payloads
from hkos.abi.errors import OverBudget, Unavailable
from hkos_fastpath.apis import APIS, requests
from hkos_fastpath.apis.contract import Relay, Request
from hkos_fastpath.apis.decoding import ANYTHING, Json, deep, from_caller
from hkos_fastpath.apis.paging.chat import ChatSplice
from hkos_fastpath.apis.paging.dialect import Dialect
from hkos_fastpath.apis.paging.messages import MessagesSplice
from hkos_fastpath.apis.paging.responses import ResponsesSplice
from hkos_fastpath.apis.paging.splice import Splice
from hkos_fastpath.apis.wording import complaint
from hkos_fastpath.calls import Answer
from hkos_fastpath.context.trimming import DESCRIPTION, PARAMETERS
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.paging.memos import Memos
from hkos_fastpath.gate.paging.window import Window, free_name, note
from hkos_fastpath.gate.relaying import Passage
from hkos_policies.schema import Config

SPLICES: dict[str, type[Splice]] = {
    "chat": ChatSplice,
    "responses": ResponsesSplice,
    "messages": MessagesSplice,
}
_LATE_TOOLS = re.compile(rb'"(defer_loading|additional_tools|tool_changes|tool_addition)"')


@dataclass(slots=True)
class Relayed:
    exchange: Callable[[Entered, Passage, Relay, Payloads], Awaitable[Answer]]
    """Sends one request, and meters and records it."""
    config: Config
    memos: Memos

    async def relay(
        self, entered: Entered, passage: Passage, relay: Relay, payloads: Payloads
    ) -> Answer:
        asked, splice_for = passage.request, SPLICES[passage.api]
        fits = asked.prompt_tokens <= (entered.task.context_tokens or 0)
        if (fits and asked.tools in (None, b"[]")) or not (history := _pageable(asked)):
            return await self.exchange(entered, passage, relay, payloads)
        tools = deep(asked.tools or b"[]", "tools")
        tool = free_name([json.encode(tools), *asked.history])
        window = Window(entered, splice_for.dialect, history, tool, self.memos, self.config)
        form = _Form(asked, history, tools, splice_for.dialect, window)
        splice = splice_for(APIS[passage.api], asked, relay, tool, window.keep)
        while True:
            try:
                shown = form.request(await window.fit(form.estimate, form.count))
            except OverBudget:
                if window.rounds or not fits:
                    raise
                # There is room for the prompt, but not for one more tool.
                return await self.exchange(entered, passage, relay, payloads)
            note(payloads, shown.history, form.offered())
            splice.begin(wary=window.wary)
            round = Passage(passage.api, shown, passage.headers, passage.send)
            answer = await self.exchange(entered, round, splice, payloads)
            if answer.status == 400 and window.gives_way(complaint(answer.body or b"")):
                continue
            if answer.status != 200 and window.rounds and asked.stream:
                # The stream has begun, so there is no status left to give.
                why = complaint(answer.body or b"")[:500]
                raise Unavailable(f"the model server answered {answer.status}: {why}")
            if answer.status != 200 or splice.over:
                return answer


def _pageable(asked: Request) -> list[Json]:
    """Its history, unless several completions would each need their own, or it can have no tool."""
    if asked.choices > 1 or bytes(asked.fields.get("functions", b"null")) != b"null":
        return []
    history = [from_caller(item, ANYTHING, "history") for item in asked.history]
    check_depth(history)
    return history if all(isinstance(item, dict) for item in history) else []


class _Form:
    """The agent's request, around another history."""

    def __init__(
        self,
        asked: Request,
        history: list[Json],
        tools: list[Json],
        dialect: Dialect,
        window: Window,
    ) -> None:
        self._asked, self._tools, self._dialect, self._window = asked, tools, dialect, window
        # Whatever is not changed goes on byte for byte. The window keeps the items alive.
        self._as_sent = dict(zip(map(id, history), asked.history, strict=True))
        self._spec = dialect.spec(window.tool, DESCRIPTION, PARAMETERS)

    def offered(self) -> Json:
        """The fields that differ from the agent's."""
        asked, tools, spec = self._asked, self._tools, self._spec
        if self._window.closed:
            return {} if tools else {"tools": [spec], "tool_choice": self._dialect.no_call()}
        choice = deep(asked.fields.get("tool_choice", b"null"), "tool_choice")
        opened = self._dialect.opened(choice, tools, spec) if self._window.wary else {}
        # Tools that come up in the history can be neither withdrawn nor forbidden that way.
        if "tools" in opened and any(map(_LATE_TOOLS.search, [asked.tools or b"", *asked.history])):
            opened = {}
        return {"tools": [*tools, spec]} | opened

    def request(self, items: list[Json]) -> Request:
        changed = {name: json.encode(value) for name, value in self.offered().items()}
        tools = changed.pop("tools", self._asked.tools)
        fields = self._asked.fields | {name: Raw(value) for name, value in changed.items()}
        history = [self._as_sent.get(id(item)) or json.encode(item) for item in items]
        body = b",".join([json.encode(fields), tools or b"", *history])
        size = requests.estimate(body, history)
        return replace(self._asked, fields=fields, history=history, tools=tools, prompt_tokens=size)

    def estimate(self, items: list[Json]) -> int:
        return self.request(items).prompt_tokens

    async def count(self, items: list[Json]) -> int:
        return self.estimate(items)
