"""Reads a message into the internal form."""

from hkos.abi.chat import Prompt, Reply
from hkos_fastpath.apis import replies, seals
from hkos_fastpath.apis.decoding import view
from hkos_fastpath.apis.messages import events
from hkos_fastpath.apis.messages.draft import Draft
from hkos_fastpath.inference.backend import Progress


class Reader:
    def __init__(self, prompt: Prompt, progress: Progress) -> None:
        self._prompt = prompt
        self._output = replies.Output(progress)
        self._draft = Draft(self._output)

    def whole(self, body: bytes) -> None:
        self._draft.whole(body)

    def event(self, data: bytes) -> bool:
        if data in (b"", b"[DONE]"):
            return bool(data)
        return "message_stop" in [event["type"] for event, _ in self._draft.event(data)]

    def reply(self) -> Reply:
        draft = self._draft
        calls = [part.call() for part in draft.parts if part.is_call and part.stopped]
        stop = replies.finished(events.stop_of(draft.stop_reason, bool(calls)))
        blocks = [(view(block, events.Block), block) for block in (p.whole() for p in draft.parts)]
        signed: list[events.Thinking | events.Redacted] = []
        for known, block in blocks:
            if known.type == "thinking" and known.signature:
                signed.append(events.Thinking(known.thinking, known.signature))
            elif known.type == "redacted_thinking":
                signed.append(view(block, events.Redacted))
        details = draft.usage.output_tokens_details
        return replies.reply(
            "".join(known.text for known, _ in blocks),
            calls,
            stop,
            self._output.usage(
                self._prompt, draft.counts, details.thinking_tokens if details else 0
            ),
            "".join(known.thinking for known, _ in blocks),
            seals.seal("messages", signed),
        )
