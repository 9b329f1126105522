"""Reads a response into the internal form."""

from msgspec import json

from hkos.abi.chat import Prompt, Reply
from hkos_fastpath.apis import replies, seals
from hkos_fastpath.apis.decoding import view
from hkos_fastpath.apis.responses import items
from hkos_fastpath.apis.responses.draft import Draft
from hkos_fastpath.apis.wording import failed
from hkos_fastpath.inference.backend import Progress


class Reader:
    def __init__(self, prompt: Prompt, progress: Progress) -> None:
        self._prompt = prompt
        self._output = replies.Output(progress)
        self._draft = Draft(self._output)

    def whole(self, body: bytes) -> None:
        self._draft.whole(body)

    def event(self, data: bytes) -> bool:
        if data not in (b"", b"[DONE]"):
            self._draft.event(data)
        return self._draft.ended or data == b"[DONE]"

    def reply(self) -> Reply:
        draft = self._draft
        if draft.head.get("error"):
            raise failed(json.encode(draft.head))
        calls = [slot for slot in draft.slots if slot.is_call and slot.is_whole]
        stop = replies.finished(draft.stop(bool(calls)))
        output = [view(slot.so_far(), items.Item) for slot in draft.slots]
        if stop != "length" and any(part.refusal for item in output for part in item.parts):
            stop = "filtered"
        encrypted = [
            items.Reasoning(
                item.id or "",
                [items.Summary(p.text) for p in item.summary or ()],
                item.encrypted_content,
            )
            for item in output
            if item.type == "reasoning" and item.encrypted_content
        ]
        return replies.reply(
            "".join(item.text for item in output),
            [items.as_call(slot.item) for slot in calls],
            stop,
            self._output.usage(self._prompt, draft.counts, draft.reasoning_tokens),
            "".join(item.reasoning for item in output),
            seals.seal("responses", encrypted),
        )
