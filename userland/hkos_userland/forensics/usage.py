"""What each agent and each task has really used."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from hkos.abi import records as ev
from hkos.abi.policy import Unit
from hkos_userland.forensics.repeats import once

HOUR_NS = 3600 * 10**9


class Usage:
    def __init__(self) -> None:
        self.tools: set[str] = set()
        self.models: set[str] = set()
        self.hourly: dict[Unit, Counter[int]] = defaultdict(Counter)

    def busiest_day(self, unit: Unit) -> int:
        """A sliding day touches up to 25 hours of the clock."""
        hours = self.hourly[unit]
        return max((sum(hours[first + n] for n in range(25)) for first in hours), default=0)


SPENDING = "Inferred", "Reserved", "Settled", "Resolved"
"""The events that `by_task` counts."""


def by_task(records: Iterable[tuple[int, ev.Record]]) -> defaultdict[str, Counter[Unit]]:
    spent, prices = defaultdict[str, Counter[Unit]](Counter), dict[str, int]()
    for _, record in once(records):
        match record.event:
            case ev.Inferred() as used:
                spent[record.task]["tokens"] += used.prompt_tokens + used.completion_tokens
            case ev.Reserved(risk=risk):
                prices[record.call] = risk
            case ev.Settled(outcome="committed" | "in_doubt" | "released"):
                spent[record.task]["risk"] += prices.get(record.call, 0)
            case ev.Resolved(applied=False):
                spent[record.task]["risk"] -= prices.get(record.call, 0)
    return spent


def by_agent(records: Iterable[tuple[int, ev.Record]]) -> defaultdict[str, Usage]:
    found = defaultdict[str, Usage](Usage)
    for _, record in once(records):
        used, hour = found[record.agent], record.at_ns // HOUR_NS
        match record.event:
            case ev.Invoked(tool=tool) | ev.Passed(tool=tool):
                used.tools.add(tool)
            case ev.Reserved(tool=tool, risk=risk):
                used.tools.add(tool)
                used.hourly["risk"][hour] += risk
            case ev.Inferred() as call:
                used.models.add(call.model)
                used.hourly["tokens"][hour] += call.prompt_tokens + call.completion_tokens
    return found
