"""What a payload says, searched by the gate's own rules for when two texts name one thing."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from msgspec import json

from hkos_fastpath.provenance import results, words
from hkos_fastpath.provenance.index import Index, Place
from hkos_fastpath.provenance.targets import Target, targets
from hkos_policies.schema import Tool

Value = str | float

MAX_VALUES = 64
"""How many of a content's values stand for it when it is compared with another."""

_EVERYTHING, _ANYWHERE = Tool(targets=["*"]), Place(False, "nowhere")
_NAME = re.compile(r"(?=.*[\d@/.]).{5,}")


def arguments(args: Any) -> list[Target]:
    """Every string and number, with its path."""
    return targets(_EVERYTHING, args if isinstance(args, dict) else {"value": args})


def text_of(payload: Any) -> str:
    return payload if isinstance(payload, str) else json.encode(payload).decode()


class Content:
    def __init__(self, *texts: str) -> None:
        self.texts = [text for text in texts if text]

    def around(self, value: Value) -> str | None:
        """The text around the first place where it holds `value`."""
        found = self._index.first(words.needles(value))
        return found and found[1]

    def holds(self, value: Value) -> bool:
        return self.around(value) is not None

    def contains(self, other: "Content") -> bool:
        return bool(other.values) and all(map(self.holds, other.values))

    def overlap(self, other: "Content") -> int:
        """How many characters of each one's values the other holds."""
        pairs = (self, other), (other, self)
        return sum(len(value) for a, b in pairs for value in a.values if b.holds(value))

    @cached_property
    def values(self) -> list[str]:
        """The longest, since those tell it from others best."""
        leaves = (leaf for document in self._documents for leaf in _leaves(document))
        return sorted(dict.fromkeys(leaves), key=len, reverse=True)[:MAX_VALUES]

    @cached_property
    def marks(self) -> list[str]:
        """What a copy would give itself away by: whole phrases, and names such as `acct-7`."""
        tokens = (t for value in self.values for t in words.marked(value).split(words.CUT.encode()))
        names = filter(_NAME.fullmatch, map(words.unmarked, tokens))
        phrases = (value for value in self.values if len(value.split()) > 2)
        return list(dict.fromkeys([*phrases, *names]))[:MAX_VALUES]

    @cached_property
    def _documents(self) -> list[Any]:
        return [document for text in self.texts for document in results.unwrapped(text)]

    @cached_property
    def _index(self) -> Index:
        index = Index()
        index.add(results.texts(self._documents), _ANYWHERE)
        return index


def _leaves(document: Any) -> Iterator[str]:
    """Without its keys, which unrelated documents have in common."""
    stack = [document]
    while stack:
        value = stack.pop()
        if isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value
        else:
            yield from results.texts(value)
