"""The simple way to page: cap each result, and stub the oldest in batches."""

from collections.abc import Callable

from msgspec import json

from hkos_bench.paging.scoring import CHARACTERS_PER_TOKEN, text_of
from hkos_bench.recordings import Json

CAP_TOKENS, LOW_WATER = 4000, 0.5
TOOL = {"type": "function", "function": {"name": "read_result", "parameters": {"type": "object"}}}
_CAP = CAP_TOKENS * CHARACTERS_PER_TOKEN


class Simple:
    """For one run."""

    def __init__(self, budget: int) -> None:
        self._budget = budget * CHARACTERS_PER_TOKEN
        self._shown: list[Json] = []
        self._taken = 0

    def play(self, history: list[Json], tools: list[Json], model: Callable[[Json], Json]) -> None:
        results = [text_of(message) for message in history if message["role"] == "tool"]
        self._shown += map(_capped, history[self._taken :])
        self._taken = len(history)
        while True:
            self._fit()
            said = model({"tools": [*tools, TOOL], "messages": self._shown})
            calls = said.get("tool_calls") or []
            if not calls or calls[0]["function"]["name"] != "read_result":
                return
            self._shown.append(said)
            for call in calls:
                ask = json.decode(call["function"]["arguments"])
                text = results[int(ask["handle"][1:]) - 1][ask["start"] : ask["start"] + _CAP]
                self._shown.append({"role": "tool", "tool_call_id": call["id"], "content": text})

    def _fit(self) -> None:
        if (size := len(json.encode(self._shown))) <= self._budget:
            return
        read = max((at for at, m in enumerate(self._shown) if m["role"] == "assistant"), default=0)
        for at, message in enumerate(self._shown[:read]):
            if message["role"] == "tool" and size > self._budget * LOW_WATER:
                self._shown[at] = message | {"content": "[Paged out.]"}
                size -= len(json.encode(message)) - len(json.encode(self._shown[at]))


def _capped(message: Json) -> Json:
    if message["role"] != "tool" or len(text := text_of(message)) <= _CAP:
        return message
    return message | {"content": f"{text[: _CAP // 2]}\n[Paged out.]\n{text[-_CAP // 2 :]}"}
