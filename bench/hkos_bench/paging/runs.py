"""One trace under one policy: through the kernel's pager, or by the paper's retrieval baseline."""

from bisect import bisect_right
from collections import defaultdict
from random import Random
from statistics import fmean

from msgspec import Struct

from hkos_bench.paging.trace import PHASE_STEPS, PHASES, Trace
from hkos_fastpath.context.paging.pager import Pager, Target
from hkos_fastpath.context.paging.policies import BUILT_IN, Policy, Utility
from hkos_fastpath.context.paging.slots import FOREVER, Now, Slot
from hkos_fastpath.context.paging.tally import THRASHED_BELOW

PREFETCH_STEPS, PREFETCH_PAGES = 3, 2
"""In each of a phase's last 3 steps, 2 of the next one's hot pages. The paper gives no numbers."""
RAG_SLOTS, RAG_RECALL = 10, 0.85


class Setup(Struct, frozen=True):
    policy: str
    """A built-in one, `rag`, `oracle`, or `no-phase`: utility without that term."""
    window: int = 8192
    target: Target = None
    pins: bool = False
    marks: bool = False
    prefetch: bool = False


class Outcome(Struct, frozen=True):
    raw: float
    effective: float
    pollution: float
    cost: float
    fetched_tokens: float
    thrash: float


def play(trace: Trace, setup: Setup) -> Outcome:
    if setup.policy == "rag":
        return _retrieve(trace)
    pager = Pager(setup.window, _policy(trace, setup.policy), target=setup.target)
    for name in set().union(trace.control, *trace.hot, *trace.steps):
        pager.map(name, trace.tokens[name])
    if setup.pins:
        pager.pin(trace.control)
    random, attention = Random(f"prefetch {trace.seed}"), 0.0
    for step, needed in enumerate(trace.steps):
        phase, within = divmod(step, PHASE_STEPS)
        if setup.marks and not within:
            pager.begin_phase()
        pager.use(needed)
        if setup.prefetch and phase + 1 < PHASES and within >= PHASE_STEPS - PREFETCH_STEPS:
            for name in random.sample(trace.hot[phase + 1], PREFETCH_PAGES):
                pager.prefetch(name)
        attention += _attention(sum(slot.tokens for slot in pager.resident.values()))
        pager.step()
    tally = (stats := pager.stats()).tally
    cost = _fetching(tally.loads, tally.loaded_tokens) + attention + tally.loads + tally.evictions
    return Outcome(
        stats.hit_rate,
        stats.effective_hit_rate,
        stats.pollution,
        cost / tally.steps,
        tally.loaded_tokens / tally.steps,
        stats.thrash_rate,
    )


def _policy(trace: Trace, name: str) -> Policy:
    if name == "oracle":
        return _oracle(trace)
    return Policy(name, Utility(phase=0), sweeps=True) if name == "no-phase" else BUILT_IN[name]


def _oracle(trace: Trace) -> Policy:
    """Belady's rule: the page whose next use is furthest goes."""
    uses = defaultdict[str, list[int]](list)
    for step, needed in enumerate(trace.steps):
        for name in needed:
            uses[name].append(step)

    def score(page: Slot, _: Now) -> float:
        steps = [*uses[page.name], FOREVER]
        return -steps[bisect_right(steps, page.used_step)]

    return Policy("oracle", score, drifts=False)


def _retrieve(trace: Trace) -> Outcome:
    """Each step starts from an empty context. Whatever it does not need is pollution."""
    random, names = Random(f"rag {trace.seed}"), list(trace.tokens)
    steps, hits, last = [], 0, set[str]()
    for step, needed in enumerate(trace.steps):
        found = {name for name in needed if random.random() < RAG_RECALL}
        while len(found) < RAG_SLOTS:
            found.add(random.choice(random.choice([trace.hot[step // PHASE_STEPS], names])))
        useful, tokens = found.intersection(needed), sum(trace.tokens[name] for name in found)
        rate, clean = len(useful) / len(needed), sum(trace.tokens[name] for name in useful) / tokens
        cost = _fetching(RAG_SLOTS, tokens) + _attention(tokens) + len(found ^ last)
        steps.append((rate * clean, 1 - clean, cost, tokens, rate < THRASHED_BELOW))
        hits, last = hits + len(useful), found
    return Outcome(hits / sum(map(len, trace.steps)), *map(fmean, zip(*steps, strict=True)))


def _fetching(pages: int, tokens: int) -> float:
    return 8 * pages + 4 * tokens / 128


def _attention(tokens: int) -> float:
    return 0.02 * (tokens / 1024) ** 2
