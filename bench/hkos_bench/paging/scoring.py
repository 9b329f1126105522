"""A model that says what was recorded, pages in what it lacks for that, and keeps the bill.

It sees only requests, as a provider would, and shares no code with the planner that it scores.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec import DecodeError, Struct, json

from hkos_bench.recordings import Json

CHARACTERS_PER_TOKEN, FRAMING_TOKENS, CACHED_PRICE = 4, 4, 0.1
MAX_ROUNDS = 4
"""Of page-ins for one step."""
LEAD_IN = 1000
"""A page-in begins this many characters before the name that it is for."""
SHORTEST_NAME, SHORTEST_QUOTE = 4, 30
_PIECE = re.compile(r" ?[A-Z]?[a-z]{1,8}| ?[A-Z]{1,4}| ?[^\s\w]{1,3}|\s{1,16}|.")
"""Splits text much as a byte-pair vocabulary does, and needs no download."""
_PATH = re.compile(r"[\w.~-]*(?:/[\w.-]+)+")
_FILE = re.compile(r"[\w-]+(?:\.[A-Za-z]\w*)+")
_WORD = re.compile(r"[A-Za-z_]\w*")
_IN_CODE = re.compile(r"\b[A-Za-z_]\w*(?=[(\[=]|\.[A-Za-z_])|(?<=[\w)\]]\.)[A-Za-z_]\w*")
"""A plain word is an identifier too if it is called, indexed, assigned to, or beside a dot."""
_CODE = re.compile(r"[_\d]|[a-z][A-Z]")


class Score(Struct):
    steps: int = 0
    faults: int = 0
    lost_words: int = 0
    """Steps that fault, or whose call has any other word that only paged-out text has."""
    blind_quotes: int = 0
    """Steps whose call repeats a line that only paged-out text has, even after its page-ins."""
    uncured: int = 0
    """Faults that page-ins did not cure."""
    refused: int = 0
    requests: int = 0
    sent: float = 0
    billed: float = 0
    """Like `sent` and `largest`, at four characters to a token."""
    billed_pieces: float = 0
    largest: float = 0


def names(text: str) -> set[str]:
    """Paths, dotted names, the parts of both, and words that are spelt or placed as code is."""
    paths = [path.rstrip(".") for path in _PATH.findall(text)]
    found = {*paths, *(part for path in paths for part in path.split("/")), *_FILE.findall(text)}
    found.update(_IN_CODE.findall(text))
    found.update(word for word in _WORD.findall(text) if _CODE.search(word))
    return {name for name in found if len(name) >= SHORTEST_NAME}


def place(name: str, text: str) -> int:
    """Where it first occurs, other than inside a longer word, or -1."""
    at = text.find(name)
    while at >= 0:
        before, after = text[max(0, at - 1) : at + 1], text[at + len(name) - 1 : at + len(name) + 1]
        if not any(re.fullmatch(r"\w\w", edge) for edge in (before, after)):
            break
        at = text.find(name, at + 1)
    return at


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def arguments_of(message: Json) -> str:
    values = []
    for call in message.get("tool_calls") or ():
        try:
            values.append(json.decode(call["function"]["arguments"]))
        except DecodeError:
            values.append(call["function"]["arguments"])
    return "\n".join(_strings(values))


def text_of(message: Json) -> str:
    return "\n".join(_strings(message.get("content")))


def _readable(messages: list[Json]) -> str:
    return "\n".join(f"{text_of(message)}\n{arguments_of(message)}" for message in messages)


@lru_cache(maxsize=1024)
def _size(part: bytes) -> tuple[float, int]:
    """In tokens by length and in pieces, of a message or of the tools."""
    if isinstance(message := json.decode(part), dict):
        calls = _strings([call["function"] for call in message.get("tool_calls") or ()])
        text = " ".join((text_of(message), *calls))
    else:
        text = part.decode()
    framing = FRAMING_TOKENS
    return len(text) / CHARACTERS_PER_TOKEN + framing, len(_PIECE.findall(text)) + framing


class Model:
    """For one run. Any tool that the run did not have is taken to be the one that pages in."""

    def __init__(self, tools: list[Json]) -> None:
        self.score = Score()
        self._own = {tool["function"]["name"] for tool in tools}
        self._cached: list[bytes] = []
        self.line: Json = {}
        self._results: list[str] = []
        self._history = ""
        self._round = 0

    def expect(self, history: list[Json], line: Json) -> None:
        """Begin the step at which `line` was said."""
        self._results = [text_of(message) for message in history if message["role"] == "tool"]
        self.line, self._history, self._round = line, _readable(history), 0
        self.score.steps += 1

    def refused(self, unpaged: Json) -> None:
        self._bill(unpaged)
        self.score.refused += 1
        self.score.faults += not self._round
        self.score.lost_words += not self._round

    def __call__(self, request: Json) -> Json:
        self._bill(request)
        messages, call = request["messages"], arguments_of(self.line)
        shown = _readable(messages)
        lost = self._lost(names(call), shown)
        if not self._round:
            words = {word for word in _WORD.findall(call) if len(word) >= SHORTEST_NAME}
            offered = json.encode(request.get("tools")).decode()
            self.score.lost_words += bool(lost or self._lost(words, f"{offered}\n{shown}"))
        asks = self._asks(lost, re.findall(r"^s\d+$", shown, re.MULTILINE)) if lost else []
        self.score.faults += bool(lost) and not self._round
        if asks and self._round < MAX_ROUNDS:
            self._round += 1
            tools = (tool["function"]["name"] for tool in request["tools"])
            return self._calling(next(name for name in tools if name not in self._own), asks)
        self.score.uncured += bool(lost)
        lines = [line for line in map(str.strip, call.split("\n")) if len(line) >= SHORTEST_QUOTE]
        self.score.blind_quotes += any(
            line not in shown and line in self._history for line in lines
        )
        return self.line

    def _lost(self, used: set[str], shown: str) -> list[str]:
        """A name that the history lacks as well is of the model's own making."""
        return [n for n in sorted(used) if place(n, shown) < 0 <= place(n, self._history)]

    def _asks(self, lost: list[str], folds: list[str]) -> list[Json]:
        """A model cannot search for a name that it does not know, so each reads a whole page: of
        the latest result that has the name. What it wrote itself, it searches for."""
        starts: dict[int, int] = {}
        own: list[str] = []
        for name in lost:
            for number in range(len(self._results), 0, -1):
                if (at := place(name, self._results[number - 1])) >= 0:
                    starts[number] = min(starts.get(number, at), at)
                    break
            else:
                own.append(name)
        reads: list[Json] = [
            {"handle": f"r{n}", "start": max(0, at - LEAD_IN)} for n, at in starts.items()
        ]
        return reads + [
            {"handle": fold, "search": name} for fold in sorted(set(folds)) for name in own
        ]

    def _calling(self, tool: str, asks: list[Json]) -> Json:
        calls = [
            {
                "id": f"page_{self.score.requests}_{number}",
                "type": "function",
                "function": {"name": tool, "arguments": json.encode(ask).decode()},
            }
            for number, ask in enumerate(asks)
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    def _bill(self, request: Json) -> None:
        """Only whole messages are cached, and only as far as they are those of the last request."""
        parts = [json.encode(part) for part in (request.get("tools"), *request["messages"])]
        same, score = sum(takewhile(bool, map(eq, parts, self._cached))), self.score
        self._cached, sent = parts, 0.0
        for at, (tokens, pieces) in enumerate(map(_size, parts)):
            price = CACHED_PRICE if at < same else 1
            score.billed += price * tokens
            score.billed_pieces += price * pieces
            sent += tokens
        score.requests += 1
        score.sent += sent
        score.largest = max(score.largest, sent)
