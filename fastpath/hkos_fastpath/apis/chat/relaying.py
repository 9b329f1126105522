"""Relays a chat completion. A choice's calls are held until it finishes, and then judged."""

from typing import Any

from msgspec import Raw, Struct, json

from hkos.abi.chat import RefusedCall
from hkos_fastpath.apis import replies, sse
from hkos_fastpath.apis.chat import chunks
from hkos_fastpath.apis.chat.request import wants_usage
from hkos_fastpath.apis.contract import Judge, Outcome, Request
from hkos_fastpath.apis.decoding import OBJECT, Json, from_backend, present
from hkos_fastpath.apis.verdicts import amended, verdict
from hkos_fastpath.apis.wording import explanation, failed, unfinished

_CALL_FIELDS = ("tool_calls", "function_call")
_TOKEN_FIELDS = ("logprobs", "token_ids")
"""These spell out all that the model wrote, calls included."""


class _Message(Struct, frozen=True, gc=False):
    content: Raw = Raw()
    reasoning: Raw = Raw()
    reasoning_content: Raw = Raw()
    tool_calls: Any = None
    function_call: Any = None


class _Choice(Struct, frozen=True, gc=False):
    message: _Message
    finish_reason: str | None = None


class _Glance(Struct, frozen=True, gc=False):
    """Enough of a plain reply to see that it makes no call. Its text is never decoded."""

    choices: list[_Choice] | None = None
    usage: chunks.Usage | None = None


_GLANCE = json.Decoder(_Glance)
_NO_USAGE = chunks.Usage()


class _Turn(chunks.Turn):
    """A choice, and what the caller has been given for its calls."""

    def __init__(self, output: replies.Output) -> None:
        super().__init__(output)
        self.settled = 0
        self.released: list[tuple[chunks.Call, Json]] = []
        self.note = ""

    async def settle(self, judge: Judge, choice: Json, field: str) -> None:
        """Put the verdicts on the held calls into `choice`, which finishes this turn."""
        self.close_calls()
        held, self.settled = self.calls[self.settled :], len(self.calls)
        if chunks.stop_of(self.finish, True) != "tools":
            return
        start, refused = len(self.released), []
        for call, whole in [(call, replies.named(call.whole())) for call in held]:
            if isinstance(found := await verdict(whole, judge), RefusedCall):
                refused.append(found)
            else:
                self.released.append((call, call.written(found)))
        message = choice[field] = choice.get(field) or {}
        message |= _fields(self.released[start:])
        if field == "delta":
            for n, written in enumerate(message.get("tool_calls", ())):
                message["tool_calls"][n] = written | {"index": start + n}
        if note := explanation(refused, after_text=any(self.text) or bool(self.note)):
            self.note += note
            content: Any = message.get("content") or ""
            more = note if isinstance(content, str) else [{"type": "text", "text": note}]
            message["content"] = content + more
        choice["finish_reason"] = self.finish_as_sent

    @property
    def finish_as_sent(self) -> str | None:
        return "stop" if self.note and not self.released else self.finish

    def choice(self, index: int, *, sent: bool) -> Json:
        calls = self.released if sent else [(c, c.written(c.whole())) for c in self.calls]
        message = {"role": "assistant", "content": "".join(self.text) + self.note * sent or None}
        refusal, reasoning = "".join(self.refusal) or None, "".join(self.reasoning) or None
        message |= present(refusal=refusal, reasoning_content=reasoning) | _fields(calls)
        finish = self.finish_as_sent if sent else self.finish
        return {"index": index, "message": message, "finish_reason": finish}


def _fields(calls: list[tuple[chunks.Call, Json]]) -> Json:
    return present(
        tool_calls=[written for call, written in calls if not call.legacy] or None,
        function_call=next((written for call, written in calls if call.legacy), None),
    )


def _withhold(choice: Json) -> None:
    for message in filter(None, (choice.get("delta"), choice.get("message"))):
        for field in _CALL_FIELDS:
            message.pop(field, None)
    choice |= {field: None for field in _TOKEN_FIELDS if field in choice}


class Relay:
    # Defaults live on the class, so that a plain reply pays for none of a stream's state.
    _plain: Outcome | None = None
    _stream: "_Stream | None" = None

    def __init__(self, request: Request, judge: Judge) -> None:
        self._request, self._judge = request, judge

    async def whole(self, body: bytes) -> bytes:
        glance = from_backend(body, _GLANCE)
        if not glance.choices:
            raise failed(body)
        size_bytes, calls = 0, False
        for choice in glance.choices:
            said = choice.message
            size_bytes += len(said.content) + (len(said.reasoning) or len(said.reasoning_content))
            calls = calls or bool(said.tool_calls or said.function_call)
        usage = glance.usage or _NO_USAGE
        read, written = replies.counts(usage.prompt_tokens, usage.completion_tokens)
        if calls:
            # Judging may fail, and the tokens are spent all the same.
            self._plain = Outcome("cut", read, written, len(body), body, b"{}")
            sent, stop, size_bytes = await self._judged(body)
        else:
            sent, stop = body, chunks.stop_of(glance.choices[0].finish_reason, False) or "cut"
        self._plain = Outcome(stop, read, written, size_bytes, body, sent)
        return sent

    async def _judged(self, body: bytes) -> tuple[bytes, str, int]:
        reply, output, stops = from_backend(body, OBJECT), replies.Output(), []
        for n, choice in enumerate(chunks.read(body).choices or ()):
            turn, given = _Turn(output), reply["choices"][n]
            turn.add(chunks.Choice(message=choice.message, finish_reason=choice.finish_reason))
            if choice.has_calls:
                replies.finished(chunks.stop_of(turn.finish, True))
                untouched = given | {"message": dict(given["message"])}
                _withhold(given)
                await turn.settle(self._judge, given, "message")
                if _same_calls(given["message"], untouched["message"]):
                    reply["choices"][n] = untouched
            stops.append(chunks.stop_of(turn.finish, bool(turn.released)))
        return amended(body, reply), stops[0] or "cut", output.size_bytes

    async def event(self, data: bytes) -> bytes:
        self._stream = self._stream or _Stream(self._request, self._judge)
        return await self._stream.event(data)

    def end(self) -> bytes:
        if self._stream is None:
            raise unfinished()
        return self._stream.end()

    def failure(self, status: int, code: str, message: str) -> bytes:
        return chunks.failure(status, code, message)

    def outcome(self) -> Outcome:
        return self._plain or (self._stream or _Stream(self._request, self._judge)).outcome()


def _same_calls(sent: Json, said: Json) -> bool:
    def calls(message: Json) -> list[object]:
        listed = [call | {"index": 0} for call in message.get("tool_calls") or ()]
        return [*listed, message.get("function_call") or None]

    return calls(sent) == calls(said)


class _Stream:
    def __init__(self, request: Request, judge: Judge) -> None:
        self._judge, self._wants_usage = judge, wants_usage(request)
        self._output = replies.Output()
        self._turns: dict[int, _Turn] = {}
        self._head: Json = {}
        self._usage = _NO_USAGE
        self._done = False

    async def event(self, data: bytes) -> bytes:
        if self._done or not data:
            return b""
        if data == chunks.DONE:
            return self.end()
        chunk = chunks.read(data)
        self._usage = chunk.usage or self._usage
        if not chunk.choices:
            return b"" if chunk.usage and not self._wants_usage else sse.frame(data)
        self._head = self._head or from_backend(data, OBJECT)
        edited: Json = {}
        for n, choice in enumerate(chunk.choices):
            if (turn := self._turns.get(choice.index)) is None:
                turn = self._turns[choice.index] = _Turn(self._output)
            turn.add(choice)
            holding = turn.settled < len(turn.calls)
            if holding or choice.has_calls or (choice.finish_reason and turn.calls):
                edited = edited or from_backend(data, OBJECT)
                _withhold(given := edited["choices"][n])
                if choice.finish_reason and holding:
                    await turn.settle(self._judge, given, "delta")
                elif choice.finish_reason:
                    given["finish_reason"] = turn.finish_as_sent
        return sse.frame(json.encode(edited) if edited else data)

    def _stop(self) -> str | None:
        turns = [turn for _, turn in sorted(self._turns.items())]
        stops = [chunks.stop_of(turn.finish, bool(turn.released)) for turn in turns]
        return stops[0] if stops and all(stops) else None

    def end(self) -> bytes:
        if self._stop() is None:
            raise unfinished()
        was_done, self._done = self._done, True
        return b"" if was_done else sse.frame(chunks.DONE)

    def outcome(self) -> Outcome:
        counts = replies.counts(self._usage.prompt_tokens, self._usage.completion_tokens)
        said = self._body(sent=False)
        sent = self._body(sent=True) if any(t.calls for t in self._turns.values()) else said
        return Outcome(self._stop() or "cut", *counts, self._output.size_bytes, said, sent)

    def _body(self, *, sent: bool) -> bytes:
        choices = [turn.choice(index, sent=sent) for index, turn in sorted(self._turns.items())]
        usage = None if self._usage is _NO_USAGE else self._usage
        return json.encode(
            self._head | {"object": "chat.completion", "choices": choices, "usage": usage}
        )
