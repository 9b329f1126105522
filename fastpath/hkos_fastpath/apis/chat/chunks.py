"""The pieces of a chat completion, and the turns that they add up to."""

from typing import Any

from msgspec import Struct, json

from hkos.abi.chat import Stop, ToolCall
from hkos_fastpath.apis import openai_style, replies, sse
from hkos_fastpath.apis.decoding import ANYTHING, MALFORMED, Json, dumps, from_backend, view
from hkos_fastpath.apis.wording import failed

DONE = b"[DONE]"


class Delta(Struct, frozen=True):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(view(part.get("text", ""), str) for part in self.content)
        return self.content or ""

    @property
    def has_calls(self) -> bool:
        return bool(self.tool_calls or self.function_call)


class Choice(Struct, frozen=True):
    index: int = 0
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None

    @property
    def has_calls(self) -> bool:
        return any(part and part.has_calls for part in (self.delta, self.message))


class _Details(Struct, frozen=True):
    reasoning_tokens: int | None = None


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: _Details | None = None


class Chunk(Struct, frozen=True):
    """An event of a stream. A plain reply reads as a stream of one."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_CHUNK = json.Decoder(Chunk)


def read(data: bytes) -> Chunk:
    chunk = from_backend(data, _CHUNK)
    if chunk.error:
        raise failed(data)
    return chunk


def is_output(data: bytes) -> bool:
    try:
        choices = _CHUNK.decode(data).choices or []
    except MALFORMED:
        return False
    # Some servers announce the role before they have read the prompt.
    return any(c.finish_reason or c.delta not in (None, Delta(), Delta("")) for c in choices)


def failure(status: int, code: str, message: str) -> bytes:
    return sse.frame(openai_style.error(status, code, message))


def stop_of(finish: str | None, calls: bool) -> Stop | None:
    match finish:
        case None | "" | "error" | "abort":
            return None
        case "length" | "model_length" | "insufficient_system_resource":
            return "length"
        case "content_filter":
            return "filtered"
    return "tools" if calls else "end"


class _Body(Struct, frozen=True):
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None


class _Part(Struct, frozen=True):
    index: int | None = None
    id: str | None = None
    type: str | None = None


class Call:
    """A tool call, as far as it has come. Its kind is the field that holds its name."""

    def __init__(self, kind: str, *, legacy: bool) -> None:
        self.kind, self.legacy = kind, legacy
        self.id = self.name = ""
        self.pieces: list[str] = []
        self.extras: Json = {}

    def whole(self) -> ToolCall:
        text = "".join(self.pieces)
        return ToolCall(
            self.id, self.name, dumps({"input": text}) if self.kind == "custom" else text
        )

    def written(self, call: ToolCall) -> Json:
        """`call`, which is this one as it was judged, in the form in which this one came."""
        field, text = (
            ("input", call.args["input"])
            if self.kind == "custom"
            else ("arguments", call.arguments)
        )
        body = {"name": call.name, field: text}
        return (
            body
            if self.legacy
            else self.extras | {"id": call.id, "type": self.kind, self.kind: body}
        )

    def is_continued_by(self, part: _Part, name: str, piece: str) -> bool:
        """Models reuse ids, and some servers give every call one index, or none at all."""
        if not (name and self.name):
            return True
        if part.index is None or name != self.name or (part.id or self.id) != self.id:
            return False
        try:
            ANYTHING.decode("".join(self.pieces))
        except MALFORMED:
            return True
        return not piece.strip()


class Turn:
    """One choice, as far as it has come."""

    def __init__(self, output: replies.Output) -> None:
        self._output = output
        self._open: dict[int | None, Call] = {}
        self.text: list[str] = []
        self.refusal: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[Call] = []
        self.finish: str | None = None

    def add(self, choice: Choice) -> None:
        delta = choice.delta or choice.message or Delta()
        unseen = self._add_calls(delta, whole=not choice.delta)
        if choice.delta and choice.message and choice.finish_reason and not self.calls:
            # Beside a delta, a message repeats what was streamed. But its calls may be news.
            unseen = self._add_calls(choice.message, whole=True)
        text, refusal = delta.text, delta.refusal or ""
        reasoning = delta.reasoning or delta.reasoning_content or ""
        self.text.append(text)
        self.refusal.append(refusal)
        self.reasoning.append(reasoning)
        self.finish = choice.finish_reason or (None if unseen else self.finish)
        self._output.add(text + refusal, reasoning, unseen)

    def close_calls(self) -> None:
        """Nothing that follows can add to the calls so far."""
        self._open.clear()

    def _add_calls(self, delta: Delta, *, whole: bool) -> str:
        unseen = ""
        for part in delta.tool_calls or ():
            if whole:
                self.close_calls()
            unseen += self._add_part(part, legacy=False)
        if delta.function_call:
            unseen += self._add_part({"index": -1, "function": delta.function_call}, legacy=True)
        return unseen

    def _add_part(self, given: Json, *, legacy: bool) -> str:
        part = view(given, _Part)
        call = self._open.get(part.index)
        kind = next((k for k in (part.type, "function", "custom") if k and given.get(k)), None)
        body = view(given[kind], _Body) if kind else _Body()
        name, piece = body.name or "", body.arguments or body.input or ""
        piece = piece if isinstance(piece, str) else dumps(piece)
        known = ("index", "id", "type", "function", "custom", kind)
        extras = {field: value for field, value in given.items() if field not in known}
        if not (part.id or (kind and any(given[kind].values()))):
            # Some servers pad their chunks with an empty call, or send a call's extras last.
            if call:
                call.extras |= extras
            return ""
        if call is None or not call.is_continued_by(part, name, piece):
            call = self._open[part.index] = Call(kind or part.type or "function", legacy=legacy)
            self.calls.append(call)
        call.id, call.name = call.id or part.id or "", call.name or name
        call.pieces.append(piece)
        call.extras |= extras
        return name + piece
