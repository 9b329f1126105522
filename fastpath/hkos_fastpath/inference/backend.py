"""What the scheduler needs of a model."""

from collections.abc import Callable
from typing import Protocol

from msgspec import json

from hkos.abi.chat import Prompt, Reply

BYTES_PER_TOKEN = 3
"""Prose runs near four and JSON near three, so an estimate errs on the budget's side."""

Progress = Callable[[str, int], None]
"""Told of each piece of output: its text for the agent (empty while the model writes a tool call
or reasons), and the tokens produced so far. The first call means that the prompt is cached."""


class Backend(Protocol):
    """Both calls raise `Invalid` if the prompt is at fault, and `Unavailable` if the model is."""

    async def count(self, prompt: Prompt) -> int:
        """The prompt's length in tokens: exact if the tokenizer is at hand, else an estimate."""

    async def generate(self, prompt: Prompt, progress: Progress) -> Reply:
        """Cancelling this stops the model's work."""


def estimate_tokens(size_bytes: int) -> int:
    """Never zero, so that no call is free."""
    return size_bytes // BYTES_PER_TOKEN + 1


def estimate_prompt(prompt: Prompt) -> int:
    return estimate_tokens(len(json.encode((prompt.tools, prompt.messages, prompt.schema))))
