"""A model server that speaks OpenAI's Chat Completions, as a backend."""

import copy
import secrets
from typing import Any, Literal

from msgspec import DecodeError, Struct, json

from hkos.abi.chat import Prompt, Reply, ToolCall, Usage
from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos_fastpath.inference.backend import Progress, estimate_prompt, estimate_tokens
from hkos_fastpath.inference.http import Pool, Response

MAX_COMPLAINT_BYTES = 64 << 10
MAX_MESSAGE_CHARS = 500
PROMPT_AT_FAULT = frozenset({400, 404, 413, 422})


class Upstream:
    def __init__(self, url: str, model: str, key: str | None, timeout_s: float) -> None:
        self._url = url.rstrip("/") + "/chat/completions"
        self._model = model
        self._key = (key or "").strip()
        self._headers = {"content-type": "application/json"}
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"
        self._pool = Pool(timeout_s)
        self._refuse_max_tokens: set[str] = set()

    def named(self, model: str) -> "Upstream":
        """Another model of the same server, over the same connections."""
        other = copy.copy(self)
        other._model = model
        return other

    async def count(self, prompt: Prompt) -> int:
        return estimate_prompt(prompt)

    async def generate(self, prompt: Prompt, progress: Progress) -> Reply:
        # OpenAI's reasoning models refuse `max_tokens` and name its successor, but Ollama ignores
        # the successor in silence. Only starting with the old name never loses the limit.
        if self._model not in self._refuse_max_tokens:
            try:
                return await self._ask(prompt, progress, "max_tokens")
            except Invalid as refusal:
                if "max_completion_tokens" not in str(refusal):
                    raise
        reply = await self._ask(prompt, progress, "max_completion_tokens")
        self._refuse_max_tokens.add(self._model)
        return reply

    async def _ask(self, prompt: Prompt, progress: Progress, limit_field: str) -> Reply:
        body = json.encode(_request(self._model, prompt, limit_field))
        draft = _Draft(progress)
        try:
            async with self._pool.post(self._url, self._headers, body) as response:
                await _receive(response, draft)
            return draft.reply(prompt)
        except KernelError as error:
            message = str(error).replace(self._key, "[key]") if self._key else str(error)
            # Cut only now, or half of a key could slip through.
            raise type(error)(message[:MAX_MESSAGE_CHARS]) from None


def _request(model: str, prompt: Prompt, limit_field: str) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": model,
        "messages": prompt.messages,
        "stream": True,
        "stream_options": {"include_usage": True},
        limit_field: prompt.max_tokens,
        "temperature": prompt.temperature,
        "top_p": prompt.top_p,
        "seed": prompt.seed,
        "stop": prompt.stop or None,
    }
    if prompt.tools:
        body["tools"] = prompt.tools
        body["tool_choice"] = (
            prompt.tool_choice
            if prompt.tool_choice in ("auto", "none", "required")
            else {"type": "function", "function": {"name": prompt.tool_choice}}
        )
    if prompt.schema == {"type": "object"}:
        # Strict mode has no way to say "any object".
        body["response_format"] = {"type": "json_object"}
    elif prompt.schema is not None:
        schema = {"name": "reply", "schema": prompt.schema, "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {field: value for field, value in body.items() if value is not None}


async def _receive(response: Response, draft: "_Draft") -> None:
    if response.status != 200:
        kind = Invalid if response.status in PROMPT_AT_FAULT else Unavailable
        complaint = _complaint(await response.read(MAX_COMPLAINT_BYTES))
        raise kind(f"the model server answered {response.status}: {complaint}")
    if not response.is_stream:
        draft.add(await response.read())
        return
    async for event in response.events():
        if event == b"[DONE]":
            await response.release()
            return
        if event:
            draft.add(event)


def _complaint(body: bytes) -> str:
    """The sentence in an error's body, wherever this kind of server puts it."""
    try:
        found = json.decode(body)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        found = body.decode(errors="replace")
    for field in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(field) or found
    return " ".join(str(found).split()) or "no reason given"


class _Function(Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct, frozen=True):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()


class _Delta(Struct, frozen=True):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct, frozen=True):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _Usage(Struct, frozen=True):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct, frozen=True):
    """An event of a stream. A plain reply reads as a stream of one."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = json.Decoder(_Chunk).decode


class _OpenCall(Struct):
    id: str
    name: str
    arguments: list[str]


class _Draft:
    """A reply, as far as it has come."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._text: list[str] = []
        self._calls: list[_OpenCall] = []
        self._open: dict[int | None, _OpenCall] = {}
        self._size_bytes = 0
        self._refused = False
        self._finish: str | None = None
        self._usage = _Usage()

    def add(self, event: bytes) -> None:
        try:
            chunk = _decode_chunk(event)
        except (DecodeError, UnicodeDecodeError, RecursionError) as fault:
            raise Unavailable(f"the model server sent no chat completion: {fault}") from None
        if chunk.error:
            raise Unavailable(f"the model server failed: {_complaint(event)}")
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or [])[:1]:
            self._finish = choice.finish_reason or self._finish
            self._extend(choice.delta or choice.message or _Delta())

    def _extend(self, delta: _Delta) -> None:
        text = (delta.content or "") + (delta.refusal or "")
        unseen = delta.reasoning or delta.reasoning_content or ""
        for part in delta.tool_calls or ():
            name, arguments = part.function.name or "", part.function.arguments or ""
            self._call_for(part).arguments.append(arguments)
            unseen += name + arguments
        self._refused |= bool(delta.refusal)
        if text or unseen:
            self._text.append(text)
            self._size_bytes += len((text + unseen).encode())
            self._progress(text, estimate_tokens(self._size_bytes))

    def _call_for(self, part: _Call) -> _OpenCall:
        """Models reuse ids, and some servers give every call one index, or none at all."""
        call, name = self._open.get(part.index), part.function.name
        if call is None or (name and call.name and _begins_another(part, call)):
            call = self._open[part.index] = _OpenCall("", "", [])
            self._calls.append(call)
        call.id, call.name = call.id or part.id or "", call.name or name or ""
        return call

    def reply(self, prompt: Prompt) -> Reply:
        stop: Literal["end", "length", "tools", "filtered"]
        if self._finish in (None, "error", "abort"):
            raise Unavailable("the model server stopped before it finished its reply")
        if self._finish == "length":
            stop = "length"
        elif self._finish == "content_filter" or self._refused:
            stop = "filtered"
        else:
            stop = "tools" if self._calls else "end"
        # A call that was cut short may still parse, and mean something else.
        calls = [
            ToolCall(call.id or f"call_{secrets.token_hex(8)}", call.name, "".join(call.arguments))
            for call in (self._calls if stop == "tools" else ())
        ]
        if not all(call.name for call in calls):
            raise Unavailable("the model server sent a tool call with no name")
        read = max(self._usage.prompt_tokens or 0, 0)
        written = max(self._usage.completion_tokens or 0, 0)
        usage = Usage(
            read or estimate_prompt(prompt),
            written or estimate_tokens(self._size_bytes),
            estimated=not (read and written),
        )
        return Reply("".join(self._text), calls, stop, usage)


def _begins_another(part: _Call, call: _OpenCall) -> bool:
    """Whether a part that carries a name is a new call, or only repeats the open one's name."""
    if part.index is None or part.function.name != call.name or (part.id or call.id) != call.id:
        return True
    try:
        json.decode("".join(call.arguments))
    except (DecodeError, RecursionError):
        return False
    return bool((part.function.arguments or "").strip())
