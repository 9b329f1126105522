"""A conversation, whichever API carried it."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, json

from hkos_fastpath.inference.backend import MEDIA_TOKENS, estimate_tokens


class Said(Struct, frozen=True):
    role: Literal["system", "user", "model"]
    text: str


class Called(Struct, frozen=True):
    tool: str
    arguments: str


class Result(Struct, frozen=True):
    """The only kind of entry that can be paged out. Its call always stays."""

    handle: str
    """`r1`, `r2`… for the agent's results, and `p1`, `p2`… for the answers to page-ins."""
    call: Called
    text: str
    media: int = 0
    """How many images and files it holds beside its text. A stand-in replaces those too."""
    failed: bool = False
    paged_in: bool = False
    """Whether it is the kernel's answer to a page-in."""
    is_fold: bool = False
    """Whether it is the text of earlier steps, whose calls have gone too. Those are `s1`, `s2`…"""

    @property
    def media_tokens(self) -> int:
        return self.media * MEDIA_TOKENS

    @property
    def tokens(self) -> int:
        return tokens_of(self.text) + self.media_tokens


Entry = Said | Called | Result


class Conversation(Struct, frozen=True):
    entries: list[Entry]
    """Oldest first, with every result in full."""
    budget: int
    """The most tokens that the prompt may have."""
    fixed_tokens: int
    """All of the prompt that is not a result's content: tools, messages, calls and framing."""
    tool: str
    """The name under which the model is offered page-ins."""
    folded: list[Result] = []
    """The results of steps that were folded. They can be paged in, but are not in the prompt."""

    @property
    def results(self) -> list[Result]:
        return [entry for entry in self.entries if isinstance(entry, Result)]

    @property
    def unread(self) -> list[Result]:
        """The results that have come since the model last spoke."""
        found = []
        for entry in reversed(self.entries):
            if isinstance(entry, Result):
                found.append(entry)
            elif isinstance(entry, Called) or entry.role == "model":
                break
        return found

    def tokens(self, stand_ins: Mapping[str, str]) -> int:
        """The size of the prompt, with these texts in place of the results that they name."""
        return self.fixed_tokens + sum(
            tokens_of(stand_ins[r.handle]) if r.handle in stand_ins else r.tokens
            for r in self.results
        )


def tokens_of(text: str) -> int:
    """As the gate estimates it when it holds a prompt to its budget."""
    return estimate_tokens(len(json.encode(text)))
