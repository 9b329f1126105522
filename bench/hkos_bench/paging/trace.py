"""The paper's synthetic trace, rebuilt from its section 4.1.2 and its appendix B."""

import math
from functools import cache
from random import Random

from msgspec import Struct

PAGES, CONTROL, HOT, NEW = 2000, 8, 60, 40
PHASES, PHASE_STEPS, DRAWS = 8, 30, 4
MIX = 62, 16, 10, 12
"""Of the draws: this phase's hot pages, the last one's, control pages, and any page."""
AHEAD = 0.08
SMALLEST, LARGEST = 32, 512
SIGMA = math.sqrt(2 * math.log(142 / 128))
"""What gives a log-normal with a median of 128 a mean of 142."""


class Reading(Struct, frozen=True):
    """Where the text can be read in two ways. The defaults were chosen before any run."""

    median_tokens: float = 128
    distinct_draws: bool = False
    ahead_per_draw: bool = False
    first_hot: int = HOT
    first_looks_anywhere: bool = False


OTHER_READINGS = {
    "sizes have a mean of 128": Reading(median_tokens=128 * 128 / 142),
    "a step's 4 pages all differ": Reading(distinct_draws=True),
    "each draw may add a next-phase page": Reading(ahead_per_draw=True),
    "the first phase has 40 hot pages": Reading(first_hot=NEW),
    "the first phase's last is any page": Reading(first_looks_anywhere=True),
}


class Trace(Struct, frozen=True):
    seed: int
    tokens: dict[str, int]
    control: list[str]
    hot: list[list[str]]
    """By phase."""
    steps: list[list[str]]


@cache
def generate(seed: int, reading: Reading) -> Trace:
    random, names = Random(seed), [str(number) for number in range(PAGES)]
    sizes = (random.lognormvariate(math.log(reading.median_tokens), SIGMA) for _ in names)
    tokens = {n: min(LARGEST, max(SMALLEST, round(s))) for n, s in zip(names, sizes, strict=True)}
    # Sizes are independent, so pages taken in order are as good as pages taken at random.
    control, taken = names[:CONTROL], CONTROL + reading.first_hot
    hot = [names[CONTROL:taken]]
    for start in range(taken, taken + NEW * (PHASES - 1), NEW):
        hot.append(names[start : start + NEW] + random.sample(hot[-1], HOT - NEW))
    steps = []
    for step in range(PHASES * PHASE_STEPS):
        phase = step // PHASE_STEPS
        last = hot[phase - 1] if phase else names if reading.first_looks_anywhere else hot[0]
        needed: list[str] = []
        while len(set(needed) if reading.distinct_draws else needed) < DRAWS:
            [pool] = random.choices([hot[phase], last, control, names], MIX)
            needed.append(random.choice(pool))
        for _ in range(DRAWS if reading.ahead_per_draw else 1):
            if phase + 1 < PHASES and random.random() < AHEAD:
                needed.append(random.choice(hot[phase + 1]))
        steps.append(list(dict.fromkeys(needed)))
    return Trace(seed, tokens, control, hot, steps)
