"""How much of each question's evidence a search puts among its first ten turns."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Unavailable
from hkos_bench import recordings
from hkos_bench.memory import locomo
from hkos_bench.memory.locomo import Conversation
from hkos_bench.report import Report, Row, progress
from hkos_fastpath.inference.encoder import files
from hkos_fastpath.memory import words

K, TARGET, PATIENCE_S = 10, 0.72, 600


def run(conversations: list[Conversation]) -> Report:
    folder, missing = _model()
    sides = {
        side: list(_through_kernel(conversations, vectors=bool(folder), tagged=side == "hkos"))
        for side in ("hkos", "untagged")
    }
    progress("baselines")
    sides["bm25"] = list(_by_words(conversations))
    if folder:
        sides["vectors"] = list(_by_vectors(conversations, folder))
    asked = [(each.id, question) for each in conversations for question in each.questions]
    recalls = {
        side: [
            len({*question.evidence} & {*found[:K]}) / len({*question.evidence})
            for (_, question), found in zip(asked, answers, strict=True)
        ]
        for side, answers in sides.items()
    }

    def table(heading: str, names: list[str]) -> list[Row]:
        groups = defaultdict(list)
        for n, name in enumerate(names):
            groups[name].append(n)
        return [
            {
                heading: name,
                "questions": len(group),
                **{side: mean(each[n] for n in group) for side, each in recalls.items()},
            }
            for name, group in sorted(groups.items())
        ]

    figures = {f"{side}_recall_at_10".removeprefix("hkos_"): mean(r) for side, r in recalls.items()}
    embedder = f"the real {files.DEFAULT_MODEL}" if folder else "no model, so search is lexical"
    return Report(
        f"Recall: {len(asked)} questions of LoCoMo's categories 1 to 4, through a real kernel and"
        f" the SDK, with no language model. Embeddings by {embedder}. A task writes each session,"
        " a turn to an episodic entry, tagged with its speaker and date; `untagged` is the same"
        " with no tags. Exactly ten turns count, neighbours included. `bm25` has the words of the"
        " turns and their tags, and `vectors` has the same model.",
        figures,
        at_least={"recall_at_10": TARGET},
        missing=missing,
        tables={
            "Recall at 10, by category": table("category", [str(q.category) for _, q in asked]),
            "Recall at 10, by conversation": table("conversation", [id for id, _ in asked]),
        },
    )


def _model() -> tuple[Path | None, dict[str, str]]:
    """Its folder, or else why it is missing."""
    if not files.installed():
        return None, {"vectors": files.HOW_TO_INSTALL}
    try:
        return files.fetch(files.DEFAULT_MODEL), {}
    except Unavailable as error:
        return None, {"vectors": str(error)}


def _through_kernel(
    conversations: list[Conversation], *, vectors: bool, tagged: bool
) -> Iterator[list[str]]:
    agents: recordings.Json = {f"reader{n}": {} for n in range(len(conversations))}
    config = {"agents": agents, "memory": {"vectors": vectors}}
    with tempfile.TemporaryDirectory() as name, recordings.kernel(Path(name), config) as home:
        for n, conversation in enumerate(conversations):
            progress(f"conversation {n + 1} of {len(conversations)}")
            key, ids = operator.ask(home, core.CreateKey(f"reader{n}")), dict[str, str]()
            for session in conversation.sessions:
                with hkos.connect(key) as task:
                    for turn in session.turns:
                        # Keys are searched too, so these say nothing.
                        ids[entry := f"t{len(ids):05}"] = turn.dia_id
                        tags = locomo.tags(session, turn) if tagged else []
                        task.memory.put(entry, turn.said, kind="episodic", tags=tags)
            with hkos.connect(key) as task:
                for question in conversation.questions:
                    yield [ids[entry] for entry in _search(task, question.question, vectors)]


def _search(task: hkos.Task, query: str, vectors: bool) -> list[str]:
    """It waits out the model's loading, and the embedding of what was written meanwhile."""
    deadline = time.monotonic() + PATIENCE_S
    while (found := task.memory.search(query, k=K)).note and vectors:
        if time.monotonic() > deadline:
            raise Unavailable(found.note)
        time.sleep(0.5)
    return [page.key for page in found.pages]


def _by_words(conversations: list[Conversation]) -> Iterator[list[str]]:
    for conversation in conversations:
        index, turns = words.Words(), conversation.turns
        index.change({n: " ".join([*tags, t.said]) for n, (t, tags) in enumerate(turns)}, [])
        for question in conversation.questions:
            weights = words.weigh(words.terms(question.question), [index])
            scores = index.scores(weights, np.ones(len(turns), np.bool_), K)
            yield [turns[n][0].dia_id for n in np.argsort(-scores)[:K]]


def _by_vectors(conversations: list[Conversation], folder: Path) -> Iterator[list[str]]:
    from hkos_fastpath.inference.encoder.bert import Bert

    bert = Bert(folder)
    for conversation in conversations:
        turns = [turn for turn, _ in conversation.turns]
        vectors = np.array([bert.embed(turn.said) for turn in turns])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        for question in conversation.questions:
            scores = vectors @ bert.embed(question.question)
            yield [turns[n].dia_id for n in np.argsort(-scores)[:K]]
