"""What the model is shown, in each round of one request."""

import itertools
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping

from msgspec import json
from msgspec.structs import replace

from hkos.abi.core import Payloads
from hkos.abi.errors import OverBudget
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.dialect import Dialect, Told
from hkos_fastpath.context import trimming
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.paging.folding import CROWDED, Folder
from hkos_fastpath.gate.paging.memos import Aside, Memo, Memos
from hkos_fastpath.gate.paging.weaving import Transcript, Weaver
from hkos_policies.schema import Agent, Config

MAX_PAGE_IN_ROUNDS = 8
MAX_PLANS = 4
"""For one prompt, each to a lower budget, while the count is above the planner's estimate."""
TOOL = "page_in"
_MOVED_THINKING = "bound to a different conversation"
"""In Anthropic's refusal of thinking that was written after another beginning."""
_NAMESAKES = re.compile(rb'"name":\s*"(%b\w*)"' % TOOL.encode())

Estimate = Callable[[list[Json]], int]
Count = Callable[[list[Json]], Awaitable[int]]
"""Both give the size of the prompt around a history. The budget is held to the count."""


class Window:
    def __init__(
        self,
        entered: Entered,
        dialect: Dialect,
        history: list[Json],
        tool: str,
        memos: Memos,
        config: Config,
    ) -> None:
        task = entered.task
        self.tool, self._dialect, self._memos = tool, dialect, memos
        self._author, self._budget, self._at = (
            entered.author,
            task.context_tokens or 0,
            len(history),
        )
        self._eviction = config.agents.get(task.agent, Agent()).eviction
        agents = Transcript(dialect, history, tool)
        self._weaver = Weaver(dialect, agents, tool)
        # Signed reasoning is for one model alone.
        self._digests = agents.digests((entered.resource, tool, self._budget))
        self._memo = self._kept = memos.latest(self._author, self._digests)
        # A request that is sent again, or that leaves out the reply to one, starts that afresh.
        self._forget({a.at for a in self._memo.asides if not self._goes_on(history, a.at)})
        self.rounds = 0

    @property
    def wary(self) -> bool:
        """Whether the model has anything to page in."""
        return bool(self._memo.stand_ins) and not self.closed

    @property
    def closed(self) -> bool:
        """Whether the model must now answer with what it has."""
        return self.rounds >= MAX_PAGE_IN_ROUNDS

    async def fit(self, estimate: Estimate, count: Count) -> list[Json]:
        """The history for the next round."""
        if self.rounds > MAX_PAGE_IN_ROUNDS:
            raise OverBudget(
                f"the model was still paging in after {MAX_PAGE_IN_ROUNDS} rounds; raise this"
                f" task's context budget of {self._budget}"
            )
        before = self._memo
        earlier = {aside.at for aside in before.asides if aside.answers} - {self._at}
        # The last resorts: to drop the page-ins of earlier requests, and to give less of new ones.
        for dropped, share in (set(), 1), (earlier, 1), (earlier, 1 / 4), (earlier, 0):
            self._memo = before
            self._forget(dropped)
            self._answer(estimate, share)
            items, size = await self._shrink(estimate, count)
            if size <= self._budget:
                return items
            if not before.asides:
                break
        raise OverBudget(
            f"a prompt of {size} tokens is past this task's context budget of {self._budget}, even"
            " with its tool results paged out; shorten its messages or its tools, or raise"
            " context_budget"
        )

    def keep(self, turn: list[Json], over: bool, told: Told) -> None:
        """Take a turn of the model's. If the reply is `over`, the agent may be back at once."""
        memo, asked = self._memo, len(self._weaver.page_ins(turn))
        if not over or 0 < asked < len(self._dialect.calls(turn)):
            memo = replace(memo, asides=[*memo.asides, Aside(self._at, turn, shared=over)])
        if over and told:
            memo = replace(memo, told=memo.told | {self._at: told})
        self._memo, self.rounds = memo, self.rounds + 1
        if over and memo != self._kept:
            self._memos.keep(self._author, self._digests[-1], memo)

    def gives_way(self, refusal: str) -> bool:
        """Whether the round that a server refused so can now be sent again.

        A batch changes what earlier thinking came after. Some models then refuse that thinking,
        and others need it, so it is left out only once it has been refused.
        """
        if _MOVED_THINKING not in refusal:
            return False
        memo, items = self._memo, self._weaver.weave(self._memo).items
        signed = {hash(found) for found in map(self._dialect.signature, items) if found}
        self._memo = replace(memo, unsigned=memo.unsigned | signed)
        return not signed <= memo.unsigned

    def _shown(self, woven: Transcript, stand_ins: Mapping[str, str]) -> list[Json]:
        items, dialect, gone = woven.with_stand_ins(stand_ins), self._dialect, self._memo.unsigned
        if not gone:
            return items
        left = (dialect.unsigned(i) if hash(dialect.signature(i)) in gone else [i] for i in items)
        return [*itertools.chain.from_iterable(left)]

    def _goes_on(self, history: list[Json], at: int) -> bool:
        return at < len(history) and self._dialect.by_model(history[at])

    def _forget(self, places: set[int]) -> None:
        if places:
            memo = self._memo
            self._memo = Memo(
                # Answers to page-ins are numbered by their order, which changes. So do folds.
                {handle: text for handle, text in memo.stand_ins.items() if handle[0] == "r"},
                [aside for aside in memo.asides if aside.at not in places],
                {at: told for at, told in memo.told.items() if at not in places},
                unsigned=memo.unsigned,
            )

    def _view(self, estimate: Estimate) -> tuple[Transcript, trimming.Conversation]:
        woven = whole = self._weaver.weave(self._memo)
        if self._memo.folded:
            woven = Folder(self._dialect, whole, self.tool).fold(self._memo.folded)
        fixed = estimate(self._shown(woven, dict.fromkeys(woven.outputs, "")))
        folded = [
            e
            for e in whole.entries
            if isinstance(e, trimming.Result) and e.handle not in woven.outputs
        ]
        return woven, trimming.Conversation(woven.entries, self._budget, fixed, self.tool, folded)

    def _folds_more(self, view: trimming.Conversation) -> bool:
        memo = self._memo
        if view.fixed_tokens <= self._budget * CROWDED:
            return False
        folded = Folder(self._dialect, self._weaver.weave(memo), self.tool).due(memo.folded, view)
        if folded > memo.folded:
            kept = {handle: text for handle, text in memo.stand_ins.items() if handle[0] != "s"}
            self._memo = replace(memo, stand_ins=kept, folded=folded)
        return folded > memo.folded

    def _answer(self, estimate: Estimate, share: float) -> None:
        """The latest page-ins, as if the results had only this `share` of their room."""
        memo = self._memo
        if memo.asides and not (last := memo.asides[-1]).answers:
            (_, view), calls = self._view(estimate), self._weaver.page_ins(last.turn)
            room = int((view.budget - view.fixed_tokens) * share)
            view = replace(view, budget=view.fixed_tokens + room)
            answers = [
                trimming.page_in(view, memo.stand_ins, call.arguments, calls=len(calls))
                for call in calls
            ]
            self._memo = replace(memo, asides=[*memo.asides[:-1], replace(last, answers=answers)])

    async def _shrink(self, estimate: Estimate, count: Count) -> tuple[list[Json], int]:
        woven, view = self._view(estimate)
        if self._folds_more(view):
            woven, view = self._view(estimate)
        before = {h: text for h, text in self._memo.stand_ins.items() if h in woven.outputs}
        for _ in range(MAX_PLANS):
            self._memo = replace(self._memo, stand_ins=trimming.plan(view, before, self._eviction))
            size = await count(items := self._shown(woven, self._memo.stand_ins))
            if size <= self._budget:
                break
            planned = min(view.budget, view.tokens(self._memo.stand_ins))
            view = replace(view, budget=max(1, planned * self._budget // size - 1))
        return items, size


def free_name(request: Iterable[bytes]) -> str:
    """A name for the tool that the agent uses for none of its own, anywhere in this JSON."""
    taken = {name.decode() for part in request for name in _NAMESAKES.findall(part)}
    names = (TOOL if n == 1 else f"{TOOL}_{n}" for n in itertools.count(1))
    return next(name for name in names if name not in taken)


def note(payloads: Payloads, shown: list[bytes], offered: Json) -> None:
    """Make `payloads` those of a new round. What the agent asked stays as it is."""
    for name in ("reply", "said", "shown"):
        payloads.pop(name, None)
    payloads["offered"] = [json.encode(offered)]
    if shown != payloads["prompt"]:
        payloads["shown"] = shown
