"""The lexical half of an index: BM25 by Tantivy, in memory. Queries are built from terms, never
parsed, so nothing that an agent says is syntax."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tantivy import (
    Document,
    Filter,
    Index,
    Occur,
    Query,
    SchemaBuilder,
    TextAnalyzer,
    TextAnalyzerBuilder,
    Tokenizer,
)

Mask = NDArray[np.bool_]
Scores = NDArray[np.floating]

MAX_TERMS = 64
"""Of a longer query, the rarest count."""
DEPTH, ENOUGH = 1000, 100
"""So many of the best matches are looked at, or more if too few of them pass the filters."""
WRITER_BYTES = 15_000_000
"""The least that Tantivy takes."""

_FILLERS = (
    "a an and are as at be been but by can could did do does for from had has have he her him his"
    " how i if in into is it its me my of on or our s she so t than that the their them then there"
    " these they this those to us was we were what when where which who whom whose why will with"
    " would you your"
).split()
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U0003ffff]+"
)
"""Thai, Lao, Burmese, Khmer, kana, Han and Hangul, in which spaces do not mark each word."""


def _analyzer(without: list[str]) -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.remove_long(256))
    builder = builder.filter(Filter.custom_stopword(without)).filter(Filter.ascii_fold())
    return builder.filter(Filter.stemmer("english")).build()


_ALL, _TELLING = _analyzer([]), _analyzer(_FILLERS)
_SCHEMA = (
    SchemaBuilder()
    .add_unsigned_field("row", indexed=True, fast=True)
    .add_text_field("text", tokenizer_name="words", index_option="freq")
    .build()
)


def terms(text: str) -> list[str]:
    """Fillers are left out, unless there is nothing else."""
    return _TELLING.analyze(spaced := _spaced(text)) or _ALL.analyze(spaced)


def _spaced(text: str) -> str:
    def singly_and_in_pairs(run: re.Match[str]) -> str:
        return f" {' '.join([*run[0], *map(str.__add__, run[0], run[0][1:])])} "

    return _UNSPACED.sub(singly_and_in_pairs, unicodedata.normalize("NFKC", text).casefold())


class Words:
    def __init__(self) -> None:
        self._index = Index(_SCHEMA)
        self._index.register_tokenizer("words", _ALL)
        self._index.config_reader("manual")
        self._searcher = self._index.searcher()

    def change(self, added: dict[int, str], removed: list[int]) -> None:
        # A writer has threads and an arena, so none is kept: there may be thousands of indexes.
        writer = self._index.writer(WRITER_BYTES, num_threads=1)
        for row, text in added.items():
            document = Document()
            document.add_unsigned("row", row)
            document.add_text("text", _spaced(text))
            writer.add_document(document)
        if removed:
            writer.delete_documents_by_query(Query.term_set_query(_SCHEMA, "row", removed))
        writer.commit()
        writer.wait_merging_threads()
        self._index.reload()
        self._searcher = self._index.searcher()

    def scores(self, weights: dict[str, float], allowed: Mask, k: int) -> Scores:
        """By row. At least the best `k` matches among those allowed have theirs."""
        clauses = []
        for term, weight in weights.items():
            # Tantivy weighs a term by its rarity in this index alone, so that is divided out.
            found = Query.term_query(_SCHEMA, "text", term, "freq")
            clauses.append((Occur.Should, Query.boost_query(found, weight / _rarity(term, [self]))))
        query, scores = Query.boolean_query(clauses), np.zeros(len(allowed), np.float32)
        wanted, passing = max(k, ENOUGH), int(np.count_nonzero(allowed))
        depth = max(DEPTH, 3 * wanted * self.count() // (2 * passing + 1))
        while passing:
            if passing <= depth < self.count():  # Naming the rows is then the shorter way.
                listed = Query.term_set_query(_SCHEMA, "row", np.flatnonzero(allowed).tolist())
                query, depth = query.and_must_match(Query.const_score_query(listed, 0)), DEPTH
            hits = self._searcher.search(query, max(depth, wanted), count=False).hits
            rows = self._searcher.fast_field_values("row", [address for _, address in hits])
            scores[np.array(rows, np.intp)] = [score for score, _ in hits]
            scores *= allowed
            if len(hits) < depth or np.count_nonzero(scores) >= wanted:
                break
            depth *= 4
        return scores

    def count(self, term: str | None = None) -> int:
        return self._searcher.doc_freq("text", term) if term else self._searcher.num_docs


def weigh(asked: list[str], indexes: Sequence[Words]) -> dict[str, float]:
    """By rarity in all of them together, so that scores from each can be compared."""
    present = (term for term in dict.fromkeys(asked) if any(each.count(term) for each in indexes))
    rarities = {term: _rarity(term, indexes) for term in present}
    return dict(sorted(rarities.items(), key=lambda pair: -pair[1])[:MAX_TERMS])


def _rarity(term: str, indexes: Sequence[Words]) -> float:
    total = sum(each.count() for each in indexes)
    # A removed row still counts for its terms, until its segment is merged.
    holding = min(total, sum(each.count(term) for each in indexes))
    return math.log(1 + (total - holding + 0.5) / (holding + 0.5))
