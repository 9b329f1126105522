"""What search knows of some entries: their words, vectors, and what filters ask about. No I/O.

Each version of an entry takes a new row, and rows never move. Vectors are compared exhaustively,
as bytes: that is exact under any filter, and takes 2 ms for 100,000.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any, get_args

import numkong
import numpy as np
from numpy.typing import DTypeLike, NDArray

from hkos.abi import pages
from hkos.abi.core import Value
from hkos.abi.tasks import UNTRUSTED
from hkos_fastpath.memory import texts, vectors, words
from hkos_fastpath.memory.calls import Filters
from hkos_fastpath.memory.words import Mask, Scores, Words

Rows = NDArray[np.intp]

EMPTY_BYTES, ROW_BYTES, TAG_BYTES = 64 << 10, 800, 600
"""Estimates, of an index, of a row besides its text and vector, and of a tag that is new."""
SPARE_ROWS = 4096
HEAD_BYTES = 48
"""So much of each key lies in an array, where a prefix is matched ten times as fast."""
TAG_TERMS = 4
"""A query can name a tag of up to so many words."""

_KINDS = (None, *get_args(pages.Kind))
_NEVER = 2**63 - 1
_COLUMNS: dict[str, DTypeLike] = {
    "head": f"S{HEAD_BYTES}",
    "live": np.bool_,
    "trusted": np.bool_,
    "kind": np.int8,
    "episode": np.int64,
    "version": np.int64,
    "written_ns": np.int64,
    "expires_ns": np.int64,
    "norm": np.float32,
}


class Index:
    def __init__(self, namespace: str, model: str) -> None:
        self.namespace, self._model = namespace, model
        self.words, self.bytes = Words(), EMPTY_BYTES
        self.keys: list[str] = []
        self.unembedded: dict[int, str] = {}
        self._columns = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
        self._vectors = np.zeros((0, 0), np.int8)
        self._latest: dict[str, tuple[int, int | None]] = {}
        """Each key's version, and its row unless it is deleted."""
        self._episodes: dict[str, int] = {}
        self._tagged: dict[str, array[int]] = {}
        self._spelt: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._order: Rows | None = None

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._columns[column][: len(self.keys)]

    @property
    def worn(self) -> bool:
        """Whether most of it is left from entries that are gone, so that a new one would pay."""
        return max(len(self.keys), len(self._latest)) > 2 * self.words.count() + SPARE_ROWS

    def update(self, changes: Iterable[tuple[str, Value]], now_ns: int) -> None:
        """Changes may come in any order, and more than once."""
        added: dict[int, str] = {}
        removed = []
        for key, entry in dict(sorted(changes, key=lambda change: change[1].version)).items():
            version, old = self._latest.get(key, (0, None))
            if entry.version > version:
                row = None
                if entry.json:
                    row = len(self.keys)
                    added[row] = self._append(key, entry, entry.json)
                self._latest[key] = entry.version, row
                removed += [] if old is None else [old]
        removed += np.flatnonzero(self["live"] & (self["expires_ns"] <= now_ns)).tolist()
        if added or removed:
            self["live"][removed], self._order = False, None
            for row in removed:
                self.embedded(row, None)
            self.words.change(added, removed)

    def backlog(self, most_texts: int, most_chars: int) -> dict[int, str]:
        """The newest rows that lack a vector, with their texts."""
        batch = {}
        for row in islice(reversed(self.unembedded), most_texts):
            if most_chars > 0:
                batch[row] = self.unembedded[row]
                most_chars -= len(batch[row])
        return batch

    def embedded(self, row: int, vector: bytes | None) -> None:
        """With None, it is given up on."""
        self.bytes -= len(self.unembedded.pop(row, ""))
        if vector:
            self._keep(row, vector)

    def allowed(self, prefixes: tuple[str, ...], filters: Filters) -> Mask:
        mask: Mask = self["live"].copy()
        if not self.namespace.startswith(prefixes):
            mask &= self._beginning(prefixes)
        if filters.kinds:
            mask &= np.isin(self["kind"], [_KINDS.index(kind) for kind in filters.kinds])
        for tag in filters.tags:
            mask &= self._with_any([tag])
        if filters.since_ns is not None:
            mask &= self["written_ns"] >= filters.since_ns
        if filters.until_ns is not None:
            mask &= self["written_ns"] < filters.until_ns
        return mask & self["trusted"] if filters.trusted_only else mask

    def named(self, asked: list[str]) -> Mask:
        """The rows with a tag that these terms spell out."""
        runs = {tuple(asked[at : at + n + 1]) for at in range(len(asked)) for n in range(TAG_TERMS)}
        return self._with_any(tag for run in runs for tag in self._spelt.get(run, ()))

    def similarities(self, vector: bytes) -> Scores:
        """The cosine of each row's vector with this one. NaN for a row that has none."""
        query, kept = np.frombuffer(vector, np.int8), self._vectors[: len(self.keys)]
        if kept.shape[1] != len(query):
            return np.full(len(kept), np.nan, np.float32)
        dots = np.asarray(numkong.cdist(query[np.newaxis], kept, metric="dot"), np.float32)
        cosines: Scores = dots.reshape(-1) / (self["norm"] * _norm(query))
        return cosines

    def order(self) -> Rows:
        """The live rows of episodes: each episode's together, in the order of their writing."""
        if self._order is None:
            rows = np.flatnonzero(self["live"] & (self["episode"] > 0))
            self._order = rows[np.argsort(self["episode"][rows] << 40 | self["version"][rows])]
        return self._order

    def _append(self, key: str, entry: Value, value: bytes) -> str:
        """Returns all the text by which it can be found."""
        row, about = len(self.keys), pages.about(entry)
        if row == len(self._vectors):
            self._grow(row + row // 2 + 16)
        episode = 0
        if about.kind == "episodic":
            episode = self._episodes.setdefault(entry.writer, len(self._episodes) + 1)
        cells = (
            (name := key.removeprefix(self.namespace)).encode()[:HEAD_BYTES],
            *(True, UNTRUSTED not in entry.labels, _KINDS.index(about.kind), episode),
            *(entry.version, entry.at_ns, min(entry.expires_ns or _NEVER, _NEVER), np.nan),
        )
        for column, cell in zip(self._columns.values(), cells, strict=True):
            column[row] = cell
        self.keys.append(key)
        for tag in about.tags:
            if tag not in self._tagged:
                self._tagged[tag], self.bytes = array("q"), self.bytes + TAG_BYTES
                self._spelt[tuple(words.terms(tag))].append(tag)
            self._tagged[tag].append(row)
        text = texts.text_of(value, about.summary)
        vector = vectors.stored(about, self._model)
        if self._model and text and not (vector and self._keep(row, vector)):
            self.unembedded[row] = texts.opening(text)
        # The kernel names scratch keys, and every page of a context would match their words.
        whole = " ".join(["" if key[0] == "~" else name, *about.tags, text])
        self.bytes += ROW_BYTES + len(key) + len(whole.encode()) + len(self.unembedded.get(row, ""))
        return whole

    def _keep(self, row: int, vector: bytes) -> bool:
        if not self._vectors.shape[1]:
            self._vectors = np.zeros((len(self._vectors), len(vector)), np.int8)
        if fits := self._vectors.shape[1] == len(vector):
            self._vectors[row] = parts = np.frombuffer(vector, np.int8)
            self._columns["norm"][row] = _norm(parts)
            self.bytes += len(vector) * 3 // 2  # The array grows by half at a time.
        return fits

    def _grow(self, rows: int) -> None:
        def longer(old: NDArray[Any]) -> NDArray[Any]:
            new = np.zeros((rows, *old.shape[1:]), old.dtype)
            new[: len(old)] = old
            return new

        self._columns = {name: longer(column) for name, column in self._columns.items()}
        self._vectors = longer(self._vectors)

    def _beginning(self, prefixes: tuple[str, ...]) -> Mask:
        mask = np.zeros(len(self.keys), np.bool_)
        for prefix in (each for each in prefixes if each.startswith(self.namespace)):
            head = prefix.removeprefix(self.namespace).encode()
            rows = np.flatnonzero(np.strings.startswith(self["head"], head[:HEAD_BYTES]))
            if len(head) > HEAD_BYTES or b"\0" in head:  # numpy takes a last NUL for padding
                rows = np.array([r for r in rows if self.keys[r].startswith(prefix)], np.intp)
            mask[rows] = True
        return mask

    def _with_any(self, tags: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.keys), np.bool_)
        for tag in tags:
            if rows := self._tagged.get(tag):
                mask[np.array(rows)] = True
        return mask


def cosine(one: bytes, other: bytes) -> float:
    left, right = np.frombuffer(one, np.int8), np.frombuffer(other, np.int8)
    return float(left.astype(np.float32).dot(right)) / (_norm(left) * _norm(right))


def _norm(vector: NDArray[np.int8]) -> float:
    wide = vector.astype(np.float32)
    return float(wide.dot(wide) ** 0.5) or 1
