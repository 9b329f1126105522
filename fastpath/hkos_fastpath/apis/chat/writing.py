"""Writes a `Reply` as a chat completion."""

import time

from msgspec import json

from hkos.abi.chat import Reply, Usage
from hkos_fastpath.apis import replies, sse, turns
from hkos_fastpath.apis.chat import chunks
from hkos_fastpath.apis.chat.request import wants_usage
from hkos_fastpath.apis.contract import Request
from hkos_fastpath.apis.decoding import Json, present

_FINISH = {"end": "stop", "length": "length", "tools": "tool_calls", "filtered": "content_filter"}


class Writer:
    def __init__(self, request: Request) -> None:
        self._wants_usage = wants_usage(request)
        self._head = {
            "id": replies.new_id("chatcmpl-"),
            "created": int(time.time()),
            "model": request.model,
        }
        self._opened = False
        self._text_chars = self._reasoning_chars = 0

    def whole(self, reply: Reply) -> bytes:
        content = reply.text or (None if reply.tool_calls else "")
        message = reply.message | {"content": content, "refusal": None}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": None,
            "finish_reason": _FINISH[reply.stop],
        }
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply.usage)}
        return json.encode(self._head | body)

    def piece(self, text: str, reasoning: str) -> bytes:
        self._text_chars += len(text)
        self._reasoning_chars += len(reasoning)
        delta = present(content=text or None, reasoning_content=reasoning or None)
        if not self._opened:
            self._opened, delta = True, {"role": "assistant", "content": ""} | delta
        return self._delta(delta) if delta else b""

    def end(self, reply: Reply) -> bytes:
        events = [
            self.piece(reply.text[self._text_chars :], reply.reasoning[self._reasoning_chars :])
        ]
        if reply.seal:
            events.append(self._delta({"reasoning_seal": reply.seal}))
        for index, call in enumerate(reply.tool_calls):
            events.append(self._delta({"tool_calls": [{"index": index} | turns.call(call)]}))
        events.append(self._delta({}, _FINISH[reply.stop]))
        if self._wants_usage:
            events.append(self._chunk(choices=[], usage=_usage(reply.usage)))
        return b"".join(events) + sse.frame(chunks.DONE)

    def failure(self, status: int, code: str, message: str) -> bytes:
        return chunks.failure(status, code, message)

    def _delta(self, delta: Json, finish: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, **fields: object) -> bytes:
        return sse.frame(json.encode(self._head | {"object": "chat.completion.chunk"} | fields))


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
