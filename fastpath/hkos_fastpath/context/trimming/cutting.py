"""Cuts a text to a number of tokens, at the end of a line if one is near."""

from hkos_fastpath.context.trimming.conversation import tokens_of
from hkos_fastpath.inference.backend import BYTES_PER_TOKEN


def head(text: str, tokens: int) -> str:
    part = text[: max(0, tokens) * BYTES_PER_TOKEN]
    while part and (size := tokens_of(part)) > tokens:  # A character may take six bytes.
        part = part[: len(part) * tokens // size]
    whole_lines = part.rfind("\n") + 1
    return part[:whole_lines] if len(text) > len(part) and whole_lines > len(part) / 2 else part


def tail(text: str, tokens: int) -> str:
    backwards = text[: -max(0, tokens) * BYTES_PER_TOKEN - 2 : -1]
    return head(backwards, tokens)[::-1]
