"""Reads a chat completion into the internal form."""

from hkos.abi.chat import Prompt, Reply
from hkos_fastpath.apis import replies
from hkos_fastpath.apis.chat import chunks
from hkos_fastpath.inference.backend import Progress


class Reader:
    def __init__(self, prompt: Prompt, progress: Progress) -> None:
        self._prompt = prompt
        self._output = replies.Output(progress)
        self._turn = chunks.Turn(self._output)
        self._usage = chunks.Usage()

    def whole(self, body: bytes) -> None:
        chunk = chunks.read(body)
        self._usage = chunk.usage or self._usage
        if chunk.choices:
            self._turn.add(chunk.choices[0])

    def event(self, data: bytes) -> bool:
        if data and data != chunks.DONE:
            self.whole(data)
        return data == chunks.DONE

    def reply(self) -> Reply:
        turn, usage = self._turn, self._usage
        stop = replies.finished(chunks.stop_of(turn.finish, bool(turn.calls)))
        details = usage.completion_tokens_details
        counts = replies.counts(usage.prompt_tokens, usage.completion_tokens)
        return replies.reply(
            "".join(map(str.__add__, turn.text, turn.refusal)),
            [call.whole() for call in turn.calls],
            "filtered" if any(turn.refusal) and stop != "length" else stop,
            self._output.usage(self._prompt, counts, details.reasoning_tokens if details else 0),
            "".join(turn.reasoning),
        )
