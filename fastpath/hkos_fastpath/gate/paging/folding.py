"""Pages out whole steps, once the model's own words and calls leave too little room. No I/O.

A step is a turn that calls tools, and their results: they stay or go together. Each run of old
steps becomes one page-in, whose answer is their text, and the planner then treats that as it does
any result. What a user or the system said is never folded.
"""

from collections.abc import Iterator
from itertools import groupby

from msgspec import json

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.dialect import Dialect, Output, text_of
from hkos_fastpath.context.trimming import Conversation, Said
from hkos_fastpath.gate.paging.weaving import Transcript
from hkos_fastpath.inference.backend import estimate_tokens

CROWDED, LEFT = 1 / 2, 1 / 4
"""Of the room that steps and results share: what steps may take, and what a fold leaves them.
With more, a batch of results frees so little that the next soon follows, and misses the cache."""
_PLAIN = ("text", "message", "thinking", "redacted_thinking", "reasoning")
"""Any other piece of a turn, such as a hosted tool's result, may mean something to the server."""


class Folder:
    def __init__(self, dialect: Dialect, whole: Transcript, tool: str) -> None:
        self._dialect, self._whole, self._tool = dialect, whole, tool
        self._steps = list(self._find_steps())

    def due(self, folded: int, view: Conversation) -> int:
        """How many steps should be folded, given the view with so many."""
        emptied = self._whole.with_stand_ins(dict.fromkeys(self._whole.outputs, ""))
        sizes = [
            estimate_tokens(len(json.encode(emptied[step.start : step.stop])))
            for step in self._steps[folded:]
        ]
        left = sum(sizes)
        room = view.budget - view.fixed_tokens + left
        if left <= room * CROWDED:
            return folded
        for n, size in enumerate(sizes, 1):
            # The last step is the one that the model is to answer.
            if left <= (room if n == len(sizes) else room * LEFT):
                break
            folded, left = folded + 1, left - size
        return folded

    def fold(self, steps: int) -> Transcript:
        """With its first `steps` folded. Results keep their handles, and folds are `s1`, `s2`…"""
        whole, dialect = self._whole, self._dialect
        gone = {n for step in self._steps[:steps] for n in step}
        items, handles, folds = list[Json](), list[str](), 0
        for is_gone, run in groupby(range(len(whole.items)), gone.__contains__):
            if not is_gone:
                for n in run:
                    items.append(whole.items[n])
                    handles += whole.handles[n]
                continue
            folds += 1
            id, text = f"fold{folds:05}", "\n".join(line for n in run for line in self._lines(n))
            handles.append(f"s{folds}")
            items += dialect.calling(id, self._tool, {"handle": handles[-1]})
            items += dialect.with_answer([], 0, dialect.answer(id, text, failed=False))
        return Transcript(dialect, items, self._tool, handles)

    def _find_steps(self) -> Iterator[range]:
        items, read, dialect = self._whole.items, self._whole.read, self._dialect
        for by_model, run in groupby(range(len(items)), lambda n: dialect.by_model(items[n])):
            if not by_model:
                continue
            turn = list(run)
            start, end = turn[0], turn[-1] + 1
            pieces = [piece for n in turn for piece in dialect.pieces([items[n]])]
            while end < len(items) and self._is_results(end):
                end += 1
            found = [each for n in range(start, end) for each in read[n]]
            calls = sorted(each.id for each in found if isinstance(each, ToolCall))
            answers = sorted(each.id for each in found if isinstance(each, Output))
            plain = all(
                piece.get("type", "text") in _PLAIN or dialect.call(piece) for piece in pieces
            )
            if calls and calls == answers and plain:
                yield range(start, end)

    def _is_results(self, n: int) -> bool:
        """Whether an item is plain results, with nothing of a user's beside them."""
        item, read = self._whole.items[n], self._whole.read[n]
        if not read or not all(isinstance(each, Output) and each.is_plain for each in read):
            return False
        return item.get("role") != "user" or len(item["content"]) == len(read)

    def _lines(self, n: int) -> Iterator[str]:
        handles = iter(self._whole.handles[n])
        for found in self._whole.read[n]:
            if isinstance(found, Said):
                yield f"[You said] {found.text}"
            elif isinstance(found, ToolCall):
                yield f"[You called] {found.name} {found.arguments}"
            else:
                media = ", which has images or files" * bool(found.media)
                kind = "Error" if found.failed else "Result"
                yield f"[{kind} {next(handles)}{media}] {text_of(found.content)}"
