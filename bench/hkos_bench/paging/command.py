"""`hkos bench paging`: the paper's tables 8 to 11, each figure beside the paper's own."""

from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from statistics import fmean, pstdev

from msgspec.structs import asdict, astuple, replace

from hkos_bench.paging import paper
from hkos_bench.paging.runs import Outcome, Setup, play
from hkos_bench.paging.trace import OTHER_READINGS, Reading, generate
from hkos_bench.report import Report, Row, progress

SEEDS, K, TOLERANCE = range(10), 1024, 0.04
CHOSEN = Reading()
FULL = Setup("utility", pins=True, marks=True, prefetch=True)
"""What the paper calls AgentOS."""
ABLATIONS = {
    "everything": FULL,
    "no pins": replace(FULL, pins=False),
    "no phase term": replace(FULL, policy="no-phase"),
    "no prefetch": replace(FULL, prefetch=False),
    "lru alone": Setup("lru"),
    "phases not announced": replace(FULL, marks=False),
    "lru with pins": Setup("lru", pins=True),
}
CLASSIC = "lru", "fifo", "lfu"
"""The policies that the paper defines fully, and whose figures must therefore agree."""

METHOD = (
    "The kernel's own pager, with no model, on a synthetic trace rebuilt from the text of"
    f" {paper.CREDIT}. Each figure is a mean of {len(SEEDS)} seeds, with the paper's in brackets,"
    " and none depends on timing. `utility` stands for the paper's AgentOS, with pinned control"
    " pages, announced phases and prefetch; the paper does not give its weights. A gap is the"
    " distance from the paper's figure. Rise and fall are of the effective hit rate, from the"
    " smallest window to the best, and from there to the largest. See docs/paging.md."
)


def run(options: Namespace) -> Report:
    if not options.data:
        return synthetic()
    from hkos_bench.paging import recorded

    second, first = recorded.run(options.data), synthetic()  # A wrong folder is refused at once.
    merged = {k: v | getattr(second, k) for k, v in asdict(first).items() if isinstance(v, dict)}
    return Report(f"{first.method}\n{second.method}", **merged)


def synthetic() -> Report:
    progress(f"the synthetic trace: {len(SEEDS)} seeds")
    tables = {
        "Table 8: policies, in a window of 8K": _policies(),
        "Table 9: windows": _windows(),
        "Table 10: targets for utility, in a window of 32K": _targets(),
        "Table 11: parts of utility, in a window of 8K": [
            {"setup": name, **_cells(setup, paper.ABLATIONS.get(name, ()))}
            for name, setup in ABLATIONS.items()
        ],
        "Other readings of the trace: raw and effective hit rates, in a window of 8K": _readings(),
    }
    figures, gaps, slopes = (dict[str, float]() for _ in range(3))
    for name in CLASSIC:
        ours, theirs = _mean(Setup(name)), Outcome(*paper.POLICIES[name])
        figures |= {f"{name}_raw_hit_rate": ours.raw, f"{name}_effective_hit_rate": ours.effective}
        gaps[f"{name}_raw_gap"] = abs(ours.raw - theirs.raw)
        gaps[f"{name}_effective_gap"] = abs(ours.effective - theirs.effective)
    for name in ("lru", "utility"):
        curve = [_mean(_setup(name, size)).effective for size in paper.WINDOWS[name]]
        slopes |= {f"{name}_rise": max(curve) - curve[0], f"{name}_fall": max(curve) - curve[-1]}
    at_least, at_most = dict.fromkeys(slopes, 0.01), dict.fromkeys(gaps, TOLERANCE)
    return Report(METHOD, figures | gaps | slopes, at_least, at_most, tables=tables)


def _policies() -> list[Row]:
    rows: list[Row] = []
    for name in (*paper.POLICIES, "weighted-lru"):
        cells = _cells(_setup(name), paper.POLICIES.get(name, ()), columns=6)
        spread = pstdev(outcome.effective for outcome in _outcomes(_setup(name), CHOSEN))
        rows.append({"policy": name, **cells, "sd_of_effective": f"{spread:.3f}"})
    return rows


def _windows() -> list[Row]:
    return [
        {"policy": name, "window": f"{size}K", **_cells(_setup(name, size), theirs)}
        for name, by_size in paper.WINDOWS.items()
        for size, theirs in by_size.items()
    ]


def _targets() -> list[Row]:
    rows: list[Row] = []
    for size, theirs in (*paper.TARGETS.items(), (0, ())):
        setup = replace(FULL, window=32 * K, target=size * K or "auto")
        ours = _mean(setup)
        worth = _beside(ours.effective / ours.cost, theirs[1] / theirs[3] if theirs else None, 5)
        target = f"{size}K" if size else "auto"
        rows.append({"target": target, **_cells(setup, theirs), "effective_per_cost": worth})
    return rows


def _readings() -> list[Row]:
    rows: list[Row] = []
    for said, reading in {"as chosen": CHOSEN, **OTHER_READINGS}.items():
        means = {name: _mean(Setup(name), reading) for name in CLASSIC}
        cells = {name: f"{mean.raw:.3f}, {mean.effective:.3f}" for name, mean in means.items()}
        rows.append({"reading": said, **cells})
    return rows


def _setup(policy: str, size: int = 8) -> Setup:
    return replace(FULL if policy == "utility" else Setup(policy), window=size * K)


def _cells(setup: Setup, theirs: Sequence[float], columns: int = 4) -> Row:
    places, ours = {"cost": 1, "fetched_tokens": 0}, list(asdict(_mean(setup)).items())
    return {
        name: _beside(value, theirs[column] if theirs else None, places.get(name, 3))
        for column, (name, value) in enumerate(ours[:columns])
    }


def _beside(ours: float, theirs: float | None, places: int) -> str:
    return f"{ours:.{places}f}" + ("" if theirs is None else f" ({theirs:.{places}f})")


def _mean(setup: Setup, reading: Reading = CHOSEN) -> Outcome:
    return Outcome(*map(fmean, zip(*map(astuple, _outcomes(setup, reading)), strict=True)))


@cache
def _outcomes(setup: Setup, reading: Reading) -> list[Outcome]:
    return [play(generate(seed, reading), setup) for seed in SEEDS]
