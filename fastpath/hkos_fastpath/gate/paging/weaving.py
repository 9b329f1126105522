"""The history as the model knows it: the agent's, with the page-ins put back. No I/O."""

from collections.abc import Hashable, Iterable, Mapping
from hashlib import blake2b
from itertools import count, groupby, takewhile

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis.decoding import Json
from hkos_fastpath.apis.paging.dialect import Content, Dialect, Output, text_of
from hkos_fastpath.context.trimming import Called, Entry, PagedIn, Result, Said
from hkos_fastpath.gate.paging.memos import Aside, Memo

_UNANSWERED = PagedIn("")


class Transcript:
    """A history, and where its results lie."""

    def __init__(
        self, dialect: Dialect, items: list[Json], tool: str, handles: Iterable[str] = ()
    ) -> None:
        """Results take these `handles`, if any are given, and else are numbered."""
        self._dialect, self.items = dialect, items
        self.entries: list[Entry] = []
        self.outputs: dict[str, tuple[int, Output]] = {}
        """By handle, each result that text can stand in for, and the number of its item."""
        self.read = [[*dialect.read(item)] for item in items]
        self.handles: list[list[str]] = [[] for _ in items]
        # Models reuse ids, so a result answers the first open call with its id in the last turn.
        waiting: dict[str, list[Called]] = {}
        opened: set[str] = set()
        numbers, given = {"r": count(1), "p": count(1)}, iter(handles)
        for n, read in enumerate(self.read):
            for found in read:
                if isinstance(found, Said):
                    self.entries.append(found)
                elif isinstance(found, ToolCall):
                    self.entries.append(called := Called(found.name, found.arguments))
                    if found.id not in opened:
                        waiting[found.id] = []
                    waiting[found.id].append(called)
                    opened.add(found.id)
                else:
                    opened.clear()
                    call = (waiting.get(found.id) or [Called("a tool", "")]).pop(0)
                    kind = "p" if call.tool == tool else "r"
                    self._add(next(given, f"{kind}{next(numbers[kind])}"), call, n, found)
        self.ids = set(waiting)

    def digests(self, scope: Hashable) -> list[int]:
        """Of each beginning of it. They tell apart one task's histories, so 64 bits are enough."""
        chain, found = hash(scope), []
        for read in self.read:
            found.append(chain := hash((chain, *map(_lasting, read))))
        return found

    def with_stand_ins(self, stand_ins: Mapping[str, str]) -> list[Json]:
        items = list(self.items)
        for handle, text in stand_ins.items():
            n, output = self.outputs[handle]
            content = self._dialect.stood_in(output, text)
            items[n] = self._dialect.with_content(items[n], output, content)
        return items

    def _add(self, handle: str, call: Called, n: int, output: Output) -> None:
        self.handles[n].append(handle)
        if output.is_plain:
            text, media = text_of(output.content), len(output.media)
            kind = {"paged_in": handle[0] == "p", "is_fold": handle[0] == "s"}
            self.entries.append(Result(handle, call, text, media, output.failed, **kind))
            self.outputs[handle] = n, output


def _lasting(found: Said | ToolCall | Output) -> Hashable:
    """Without what clients change as they send it again: the system prompt and cache marks."""
    if isinstance(found, Output):
        return found.id, text_of(found.content), found.is_plain
    return None if isinstance(found, Said) and found.role == "system" else found


class Weaver:
    def __init__(self, dialect: Dialect, agents: Transcript, tool: str) -> None:
        self._dialect, self._agents, self._tool = dialect, agents, tool
        self._taken: set[str] = set()

    def weave(self, memo: Memo) -> Transcript:
        if not memo.asides:
            return self._agents
        dialect, history = self._dialect, self._agents.items
        self._taken = set(self._agents.ids)
        groups = {at: list(group) for at, group in groupby(memo.asides, lambda aside: aside.at)}
        items = history[: min(groups)]
        for (at, asides), end in zip(groups.items(), [*groups, len(history)][1:], strict=True):
            turn = list(takewhile(dialect.by_model, history[at:end]))
            after = history[at + len(turn) : end]
            if turn and memo.told.get(at):
                turn = dialect.without(turn, memo.told[at])
            for aside in asides:
                if not aside.shared:
                    bare = dialect.with_pieces(aside.turn, self._others(aside.turn))
                    own, answers = self._with_page_ins(aside, bare, [])
                    items += [*own, *answers]
                elif turn:
                    turn, after = self._with_page_ins(aside, turn, after)
            items += [*turn, *after]
        return Transcript(dialect, items, self._tool)

    def page_ins(self, turn: list[Json]) -> list[ToolCall]:
        return [call for call in self._dialect.calls(turn) if call.name == self._tool]

    def _others(self, turn: list[Json]) -> list[Json]:
        return [piece for piece in self._dialect.pieces(turn) if not self._dialect.call(piece)]

    def _with_page_ins(
        self, aside: Aside, turn: list[Json], after: list[Json]
    ) -> tuple[list[Json], list[Json]]:
        """Each goes where the model made it, and its answer likewise among the results."""
        dialect, answers, calls = self._dialect, iter(aside.answers), count()
        pieces = list(dialect.pieces(turn))
        for place, piece in enumerate(dialect.pieces(aside.turn)):
            if (call := dialect.call(piece)) is None:
                continue
            n = next(calls)
            if call.name == self._tool:
                id, answer = self._unique(call.id), next(answers, _UNANSWERED)
                # The agent's copy may lack some of what came before its calls.
                later = [k for k, each in enumerate(pieces) if dialect.call(each)][n:]
                place = min(later, default=len(pieces)) if aside.shared else place
                pieces.insert(place, piece | {dialect.CALL_ID: id})
                made = dialect.answer(id, self._content(answer), failed=answer.failed)
                after = dialect.with_answer(after, n, made)
        return dialect.with_pieces(turn, pieces), after

    def _unique(self, id: str) -> str:
        while id in self._taken:
            # Nine letters and digits are what the strictest servers take.
            id = blake2b(f"{id} {len(self._taken)}".encode()).hexdigest()[:9]
        self._taken.add(id)
        return id

    def _content(self, answer: PagedIn) -> Content:
        source = self._agents.outputs.get(answer.media_of)
        if not (media := source[1].media if source else []):
            return answer.text
        return [{"type": self._dialect.TEXT, "text": answer.text}, *media]
