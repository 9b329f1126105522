"""Recorded coding runs, through a real gateway that holds them to a context budget."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import astuple, replace

from hkos.abi.errors import Invalid, OverBudget, Unavailable
from hkos_bench import recordings
from hkos_bench.paging.scoring import CACHED_PRICE, Model, Score, arguments_of
from hkos_bench.paging.simple import CAP_TOKENS, Simple
from hkos_bench.recordings import Episode, Json, Stage
from hkos_bench.report import Report, Row, progress

BUDGET = 32_000
Player = Callable[[list[Json], list[Json], Model], object]
"""Takes one step's history and tools to the model."""

METHOD = (
    "Recorded runs, replayed step by step through a real kernel with a context budget of {budget}."
    " The model is replayed: it shows what paging costs and hides, not what a live model would do."
    " Each prompt is billed as the model server received it, with messages that repeat the start of"
    f" the last one at {CACHED_PRICE:g}. A token is four characters; pieces are counted by a rule"
    " that splits text as a vocabulary would. A step faults when its call has a name that the"
    " history has but the prompt lacks: a path, a dotted name, a part of either, a word with an"
    " underscore, a digit or an inner capital, or one that is called, indexed or assigned to. Any"
    " other such word is counted as lost, and not billed. At a fault, the model pages"
    " in a range of a result, or searches its own folded steps, and that is billed with another"
    " request. A step that the gateway refuses is a fault, and is billed unpaged. A blind quote is"
    " a call that repeats a paged-out line; it is counted, not billed. The simple method caps"
    f" results at {CAP_TOKENS} tokens and stubs the oldest in batches, and may pass the budget."
)


def run(data: Path, budget: int = BUDGET) -> Report:
    episodes = [episode for episode in recordings.load(data, "swe") if _steps(episode)]
    if not episodes:
        raise Invalid(f"no run in {data} has a message of the model's")
    progress(f"recorded runs: {len(episodes)}")
    kept = [_scored(episode, _keeping) for episode in episodes]
    simple = [_scored(episode, Simple(budget).play) for episode in episodes]
    agents = {f"run{n}": episode for n, episode in enumerate(episodes)}
    config = {agent: {"tools": ["*"], "context_budget": budget} for agent in agents}
    # Nothing is run, and a call that was held for approval would end its replay.
    tools = {t["function"]["name"]: {"effect": "read"} for each in episodes for t in each.tools}
    with recordings.stage({"agents": config, "tools": tools}) as stage:
        paged = [_scored(each, partial(_gateway, stage, agent)) for agent, each in agents.items()]
    ours, theirs = _compared(kept, paged), _compared(kept, simple)
    figures = ours | {f"simple_{name}": theirs[name] for name in ("billed_reduction", "fault_rate")}
    halves = {"all": slice(None), "odd": slice(0, None, 2), "even": slice(1, None, 2)}
    methods: list[Row] = [
        {"method": name, "runs": runs, **_compared(kept[half], scores[half])}
        for runs, half in halves.items()
        for name, scores in (("gateway", paged), ("simple", simple))
        if scores[half]
    ]
    each_run: list[Row] = [
        {
            "run": episode.id,
            "steps": after.steps,
            "faults": after.faults,
            "billed_unpaged": before.billed,
            "billed": after.billed,
        }
        for episode, before, after in zip(episodes, kept, paged, strict=True)
    ]
    return Report(
        METHOD.format(budget=budget),
        figures,
        at_least={"billed_reduction": 3},
        at_most={"fault_rate": 0.03, "refused_steps": 0},
        tables={"Recorded runs, against keeping everything": methods, "Each run": each_run},
    )


def _steps(episode: Episode) -> list[int]:
    return [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]


def _scored(episode: Episode, play: Player) -> Score:
    model = Model(episode.tools)
    for at in _steps(episode):
        model.expect(history := episode.messages[:at], episode.messages[at])
        play(history, episode.tools, model)
    return model.score


def _keeping(history: list[Json], tools: list[Json], model: Model) -> None:
    model({"tools": tools, "messages": history})


def _gateway(
    stage: Stage, agent: str, history: list[Json], tools: list[Json], model: Model
) -> None:
    try:
        said = stage.play(agent, history, model, tools)
    except OverBudget:
        model.refused({"tools": tools, "messages": history})
        return
    if arguments_of(said) != arguments_of(model.line):
        raise Unavailable(f"the gateway changed a call of {agent}, at message {len(history)}")


def _compared(kept: list[Score], paged: list[Score]) -> dict[str, float]:
    before, after = _total(kept), _total(paged)
    return {
        "billed_reduction": before.billed / after.billed,
        "fault_rate": after.faults / after.steps,
        "sent_reduction": before.sent / after.sent,
        "billed_reduction_in_pieces": before.billed_pieces / after.billed_pieces,
        "lost_word_rate": after.lost_words / after.steps,
        "blind_quote_rate": after.blind_quotes / after.steps,
        "uncured_faults": after.uncured,
        "refused_steps": after.refused,
        "largest_prompt": after.largest,
    }


def _total(scores: list[Score]) -> Score:
    total = Score(*map(sum, zip(*map(astuple, scores), strict=True)))
    return replace(total, largest=max(score.largest for score in scores))
