"""`hkos bench crashes`."""

import os
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from hkos_bench.crashes import kills
from hkos_bench.crashes.simulator.life import CRASHES, Outcome, live
from hkos_bench.report import Report, Row, progress

METHOD = (
    "Simulated crashes: the real core and gate run on a seeded clock, disk and links, with a"
    " simulated tool and a simulated model. Each crash comes just before or just after a sync, and"
    " an oracle checks every invariant. Kills: kill -9 of a real kernel's processes, while"
    f" {kills.PAYERS} SDK clients pay through a real sandboxed tool and {kills.WRITERS} write to"
    " memory. Effects and overdrafts are counted from a file that the tool itself writes. No model"
    " is called."
)


def run(options: Namespace) -> Report:
    simulated, killed, violations = Counter[str](), Counter[str](), list[Row]()
    began = time.monotonic()
    for outcome in simulate(options.crashes, options.seed):
        simulated.update(outcome.counts)
        again = f"--seed {outcome.seed} --crashes {outcome.crashes} --kills 0"
        violations += [
            {"broken": promise, "how": how, "replay_with": again}
            for promise, how in outcome.violations
        ]
    figures: dict[str, float] = {"simulated_s": (between := time.monotonic()) - began}
    if options.kills:
        killed, real = kills.suffer(options.kills, options.seed)
        violations += [{"broken": promise, "how": how} for promise, how in real.found]
        for kind in ("effects", "writes"):
            flying = killed.pop(f"{kind}_in_flight", 0)
            figures[f"{kind}_in_flight_per_kill"] = flying / max(1, killed["kills"])
        figures["kills_s"] = time.monotonic() - between

    totals = {"violations": len(violations), "simulated_crashes": simulated.pop("crashes", 0)}
    sites = {name: simulated.pop(name) for name in sorted(simulated) if name.startswith("at ")}
    totals["kills"] = killed.pop("kills", 0)
    totals |= {f"simulated_{name}": n for name, n in sorted(simulated.items())}
    totals |= dict(sorted(killed.items()))
    tables: dict[str, list[Row]] = {
        "Violations": violations,
        "Where the simulator crashed": [{"sync_of": s[3:], "crashes": n} for s, n in sites.items()],
    }
    tables = {title: rows for title, rows in tables.items() if rows}
    return Report(METHOD, totals | figures, at_most={"violations": 0}, tables=tables)


def simulate(crashes: int, seed: int) -> list[Outcome]:
    """A life for each seed from `seed` on, on all cores, until they have had `crashes`."""
    shares = [min(CRASHES, crashes - done) for done in range(0, crashes, CRASHES)]
    outcomes: list[Outcome] = []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        for outcome in pool.map(live, range(seed, seed + len(shares)), shares):
            outcomes.append(outcome)
            for promise, how in outcome.violations:
                progress(f'seed {outcome.seed} breaks "{promise}": {how!r}')
            if len(outcomes) % 50 == 0:
                progress(f"{len(outcomes) * CRASHES} of {crashes} simulated crashes")
    return outcomes
