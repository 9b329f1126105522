"""Whether a history of one register is linearizable, given that no value is written twice.

This is Gibbons and Korach's test. A write and the reads that saw it need the register for a span
of time. If one of them ended before another began, they need it for all the time between. If not,
any one instant that they have in common will do.
"""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

FIRST = None
"""What the register holds before any write."""


class Step(NamedTuple):
    wrote: bool
    value: object
    began: float
    ended: float
    """Infinite for a write that never returned, which may or may not have been made."""


def violation(history):
    """None, or words for what no order of the steps can explain."""
    writes = {step.value: step for step in history if step.wrote}
    writes[FIRST] = Step(True, FIRST, -2, -1)
    groups = defaultdict(list, {value: [step] for value, step in writes.items()})
    for step in history:
        if not step.wrote:
            if step.value not in writes or step.ended < writes[step.value].began:
                return f"{step.value} was read before it was written"
            groups[step.value].append(step)
    spans, instants = [], []
    for value, steps in groups.items():
        first_end, last_start = min(s.ended for s in steps), max(s.began for s in steps)
        if first_end < last_start:
            spans.append((first_end, last_start, str(value)))
        else:
            instants.append((last_start, first_end, str(value)))
    spans.sort()
    for (_, until, old), (since, _, new) in pairwise(spans):
        if since < until:
            return f"{old} was read after {new} had replaced it"
    for since, until, new in instants:
        if (place := bisect_left(spans, (since,))) and until < spans[place - 1][1]:
            return f"{spans[place - 1][2]} was read after {new} had replaced it"
    return None
