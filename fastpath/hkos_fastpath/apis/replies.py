"""What the three readers share: counting a backend's output, and making a `Reply` of it."""

import secrets

from hkos.abi.chat import Prompt, Reply, Stop, ToolCall, Usage
from hkos.abi.errors import Unavailable
from hkos_fastpath.apis.wording import unfinished
from hkos_fastpath.inference.backend import Progress, estimate_prompt, estimate_tokens

Counts = tuple[int | None, int | None]
"""The tokens read and written, as far as a backend said."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def counts(read: int | None, written: int | None) -> Counts:
    """Servers that do not count say zero, and no call is free. Nor is one beyond all reason."""
    return _plausible(read), _plausible(written)


def _plausible(tokens: int | None) -> int | None:
    return tokens if tokens and 0 < tokens < 10**9 else None


class Output:
    """What a model has written so far."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress = progress
        self.size_bytes = 0

    def add(self, text: str = "", reasoning: str = "", unseen: str = "") -> None:
        if text or reasoning or unseen:
            self.size_bytes += len((text + reasoning + unseen).encode())
            if self._progress:
                self._progress(text, estimate_tokens(self.size_bytes), reasoning)

    def usage(self, prompt: Prompt, said: Counts, reasoning_tokens: int | None) -> Usage:
        read, written = said
        return Usage(
            read or estimate_prompt(prompt),
            written or estimate_tokens(self.size_bytes),
            estimated=not (read and written),
            reasoning_tokens=_plausible(reasoning_tokens) or 0,
        )


def finished(stop: Stop | None) -> Stop:
    if stop is None:
        raise unfinished()
    return stop


def reply(
    text: str, calls: list[ToolCall], stop: Stop, usage: Usage, reasoning: str, seal: str = ""
) -> Reply:
    # A call that was cut short may still parse, and mean something else.
    calls = [named(call) for call in calls] if stop == "tools" else []
    return Reply(text, calls, stop, usage, reasoning, seal)


def named(call: ToolCall) -> ToolCall:
    if not call.name:
        raise Unavailable("the model server sent a tool call with no name")
    return call if call.id else ToolCall(new_id("call_"), call.name, call.arguments)
