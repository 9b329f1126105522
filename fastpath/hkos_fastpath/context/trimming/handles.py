"""What stands in for a result: enough for a model to know whether it needs it, and how to ask."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from math import log

from hkos_fastpath.context.trimming.conversation import Result, tokens_of
from hkos_fastpath.context.trimming.cutting import head, tail
from hkos_fastpath.context.trimming.names import names_in, stems_in

NAMES_SHARE, HEAD_SHARE = 0.6, 0.5
"""Names take up to this share of the room. The beginning takes this of the rest."""
SCANNED_PER_TOKEN = 256
"""The characters read for each token written, so that the budget bounds the work of a batch."""
CALL_TOKENS = 24
TOPICAL = 8
"""The worth of a name that has a word of the task, where another has 1."""


def bare(result: Result) -> str:
    """The least that can stand in. The call is beside it, and the tool's description explains."""
    return f"[Paged out: {result.handle}{', an error' * result.failed}]"


class Writer:
    """Writes the stand-ins of one plan, so that no two of them list the same name."""

    def __init__(self, tool: str, shown: Iterable[str], talk: str) -> None:
        """`shown` is the rest of the prompt, and `talk` says what the agent is working on."""
        self._tool, self._topics = tool, frozenset(stems_in(talk))
        self._known = {name for text in shown for name in names_in(text)}

    def stand_in(self, result: Result, tokens: int) -> str:
        """Of at most `tokens`, or else bare."""
        text, title = result.text, self._title(result)
        # Offsets are at their longest here.
        room = tokens - tokens_of(_laid_out(title, " ", len(text), len(text) + 1, " ", [" "]))
        if room < 0:
            return bare(result)
        counts = names_in(text, tokens * SCANNED_PER_TOKEN)
        # The ends come first, so that no name is listed that they show. They then take what the
        # names have left.
        ends = _ends(text, round(room * (1 - NAMES_SHARE)))
        self._known.update(names_in("\n".join(ends)))
        names = self._chosen(counts, room - sum(map(tokens_of, ends)))
        first, last = _ends(text, room - tokens_of(" ".join(names)))
        self._known.update(names)
        return _laid_out(title, first, len(first), len(text) - len(last), last, names)

    def _title(self, result: Result) -> str:
        arguments = head(result.call.arguments, CALL_TOKENS)
        call = f"{result.call.tool} {arguments}{'…' * (arguments != result.call.arguments)}"
        what = f"the {'error' if result.failed else 'result'} of {call}"
        lines = result.text.count("\n") + 1
        media = f", {result.media} images or files" * bool(result.media)
        return (
            f"[Paged out: {'your earlier steps, with their results' if result.is_fold else what}"
            f" ({len(result.text)} characters, {lines} lines{media})."
            f' To read or search it, call {self._tool} with handle "{result.handle}".]'
        )

    def _chosen(self, counts: dict[str, int], tokens: int) -> list[str]:
        """Of the names that the prompt has nowhere else, those worth most for their size."""
        stems = {name: self._topics & stems_in(name) for name in counts if name not in self._known}
        spread = Counter(chain.from_iterable(stems.values()))
        # A word that half of the names share, as a folder's does, singles none of them out.
        topical = {
            found: TOPICAL * sum(spread[stem] ** -0.5 for stem in sorted(found))
            for found in set(stems.values())
        }

        def worth(name: str) -> float:
            return (1 + log(counts[name]) + topical[stems[name]]) / (len(name) + 8)

        ranked = "\n".join([*sorted(stems, key=worth, reverse=True), ""])
        return head(ranked, tokens).split("\n")[:-1]


def _ends(text: str, tokens: int) -> tuple[str, str]:
    first = head(text, int(tokens * HEAD_SHARE))
    return first, tail(text[len(first) :], tokens - tokens_of(first))


def _laid_out(title: str, first: str, start: int, end: int, last: str, names: list[str]) -> str:
    gap = f"[… characters {start} to {end} are left out …]" * (start < end)
    listed = f"[Names in it: {' '.join(names)}]" * any(names)
    return "\n".join(part for part in (title, first, gap, last, listed) if part)
