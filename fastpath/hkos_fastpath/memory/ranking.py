"""Orders the entries of some indexes for a query. No I/O.

An entry's own score joins words and meaning, each relative to the best that this search found. An
entry of an episode then gains from those around it, since a reply or a result seldom repeats the
words of what it answers. An entry that the filters exclude neither gains nor lends.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from hkos_fastpath.memory import words
from hkos_fastpath.memory.calls import Hit, Search
from hkos_fastpath.memory.index import Index, cosine
from hkos_fastpath.memory.words import Scores

MEANING = 0.75
"""Beside 1 for words."""
NEIGHBOURS = {-2: 0.1, -1: 0.4, 1: 0.2, 2: 0.1}
"""What an entry takes of the score of the one so many places after it."""
EPISODE = 0.5
"""What it takes of the best score in its episode."""
NAMED_TAG = 0.25
"""What it gains if the query names one of its tags."""
ALIKE = 0.2
"""An entry is like a query if its cosine is this much of the way from an unrelated text's to 1."""

_ALONE = 1 + EPISODE + sum(NEIGHBOURS.values()) / 2
"""An entry outside any episode is ranked as if its neighbours matched half as well as it does."""
_MOST = (1 + MEANING) * (1 + EPISODE + sum(NEIGHBOURS.values())) * (1 + NAMED_TAG)


def rank(
    indexes: Sequence[Index], search: Search, vector: bytes | None, unrelated: Sequence[bytes] = ()
) -> tuple[list[Hit], int]:
    """Also gives how many entries that pass the filters have no vector to compare.

    Given the vectors of `unrelated` texts, meaning counts only for entries that are like the query.
    """
    masks = [index.allowed(tuple(search.within), search.filters) for index in indexes]
    if not any(mask.any() for mask in masks):
        return [], 0
    asked, allowed = words.terms(search.query), np.concatenate(masks)
    weights = words.weigh(asked, [index.words for index in indexes])
    parts = zip(indexes, masks, strict=True)
    own = np.concatenate([index.words.scores(weights, mask, search.k) for index, mask in parts])
    own /= own.max() or 1
    meaning, lacking = own, 0
    if vector:
        cosines = np.concatenate([index.similarities(vector) for index in indexes if index.keys])
        known = allowed & ~np.isnan(cosines)
        lacking = int(np.count_nonzero(allowed) - np.count_nonzero(known))
        if known.any():
            meaning = own.copy()
            meaning[known] = _standing(cosines[known]) * (
                cosines[known] >= _floor(vector, unrelated)
            )
    own = own + MEANING * meaning
    hits, ends = [], np.cumsum([len(mask) for mask in masks])
    for index, mask, part in zip(indexes, masks, np.split(own, ends[:-1]), strict=True):
        scores = _in_context(index, part) * mask
        scores[index.named(asked)] *= 1 + NAMED_TAG
        hits += _best(index, scores, search.k)
    return sorted(hits, key=lambda hit: (-hit.score, -hit.version))[: search.k], lacking


def _standing(cosines: Scores) -> Scores:
    """1 for the best and about 0 for the average, since each model has a range of its own."""
    average = cosines.mean()
    lead = cosines.max() - average
    above = np.maximum(cosines - average, 0) / lead if lead > 1e-6 else 1
    standing: Scores = 0.99 * above + 0.01 * (cosines + 1) / 2
    return standing


def _floor(vector: bytes, unrelated: Sequence[bytes]) -> float:
    """No one cosine would do: that of unrelated texts is 0 by one model, and 0.7 by another."""
    if not (comparable := [each for each in unrelated if len(each) == len(vector)]):
        return -math.inf
    usual = fmean(cosine(vector, each) for each in comparable)
    return usual + ALIKE * (1 - usual)


def _in_context(index: Index, own: Scores) -> Scores:
    scores, order = own * np.float32(_ALONE), index.order()
    if len(order):
        ordered, episode = own[order], index["episode"][order]
        gained = ordered.copy()
        for offset, share in NEIGHBOURS.items():
            early, late = slice(None, -abs(offset)), slice(abs(offset), None)
            taker, giver = (early, late) if offset > 0 else (late, early)
            gained[taker] += share * ordered[giver] * (episode[taker] == episode[giver])
        starts = np.flatnonzero(np.diff(episode, prepend=0))
        best = np.repeat(np.maximum.reduceat(ordered, starts), np.diff(starts, append=len(order)))
        scores[order] = gained + EPISODE * best * (gained > 0)
    return scores


def _best(index: Index, scores: Scores, k: int) -> list[Hit]:
    """Among equals, the newest."""
    rows, versions = np.flatnonzero(scores > 0), index["version"]
    if len(rows) > k:
        rows = np.flatnonzero(scores >= np.partition(scores[rows], -k)[-k])
        rows = rows[np.lexsort((versions[rows], scores[rows]))[-k:]]
    return [Hit(index.keys[r], int(versions[r]), min(1.0, float(scores[r]) / _MOST)) for r in rows]
