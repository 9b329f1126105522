"""A model's tokenizer and chat template."""

import re

from hkos.abi.chat import Prompt
from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine import output, transcript
from hkos_fastpath.inference.engine.runtime import cause, genai

TRUNCATED_AT = 8192
"""A tokenizer built from GGUF drops, in silence, all but this many tokens of a text."""
MAX_PROMPT_CHARS = 1 << 20
WORD_START = re.compile(r"(?<=\S) (?=\S)")


class Tokens:
    def __init__(self, tokenizer: genai.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[int, bytes] = {id: raw for raw, id in tokenizer.get_vocab().items()}
        controls = [
            re.escape(raw.decode())
            for id, raw in self._spellings.items()
            if len(raw) > 2 and raw[:1] in b"<[" and not tokenizer.decode([id])
        ]
        self._control = re.compile("|".join(controls) or "(?!)")

    def of(self, prompt: Prompt) -> list[int]:
        turns = [
            {"role": role, "content": self._defuse(text)} for role, text in transcript.turns(prompt)
        ]
        if (size := sum(len(turn["content"]) for turn in turns)) > MAX_PROMPT_CHARS:
            raise Invalid(f"a prompt of {size} characters is far past the model's window")
        try:
            text = self._tokenizer.apply_chat_template(turns, add_generation_prompt=True)
            return self.encode(text + self._defuse(output.opening(prompt)))
        except RuntimeError as fault:
            raise Invalid(f"the model's chat template refuses this: {cause(fault)}") from None

    def encode(self, text: str) -> list[int]:
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        ids: list[int] = encoded.input_ids.data[0].tolist()
        if len(ids) != TRUNCATED_AT:
            return ids
        # No token spans the start of a word, so halves that meet at one encode as the whole does.
        middle = len(text) // 2
        word = WORD_START.search(text, middle, middle * 3 // 2)
        cut = word.start() if word else middle
        return self.encode(text[:cut]) + self.encode(text[cut:])

    def spell(self, id: int) -> bytes:
        """A token's bytes, which may be only part of a character."""
        return self._spellings.get(id) or self._tokenizer.decode([id]).encode()

    def _defuse(self, text: str) -> str:
        """Break up control tokens, or a tool's result could end its turn and speak as `system`."""
        return self._control.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)
