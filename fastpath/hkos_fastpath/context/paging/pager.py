"""The pager: a state machine that says which of a context's pages are in its window.

A step is one prompt. Between steps, pages are mapped, used, pinned and evicted. After every call,
each pinned page is resident, and the resident pages fit the budget. A call that cannot keep that
true raises before it has changed anything. One that may evict returns the names that it evicted.
"""

from collections.abc import Container, Iterable, Mapping
from copy import copy
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi.errors import Denied
from hkos_fastpath.context.paging.locality import SPAN, Locality
from hkos_fastpath.context.paging.policies import UTILITY, Policy
from hkos_fastpath.context.paging.slots import FOREVER, Fault, Now, Outdated, Slot
from hkos_fastpath.context.paging.table import Table
from hkos_fastpath.context.paging.tally import Meter, Stats

Target = int | Literal["auto"] | None
FILL = 0.75
"""The share of a calibrated target that the working set takes. Much more, and it would thrash."""
NEARLY_FULL = 0.9
LIKELY = 0.5
"""The least confidence at which a page is prefetched."""


class State(Struct, frozen=True):
    """A snapshot. Budgets and the policy are the operator's, so it holds neither."""

    slots: list[Slot]
    locality: Locality
    meter: Meter
    target: int
    """As last calibrated."""


class Used(Struct, frozen=True):
    faults: dict[str, Fault]
    """A page that is not here was a hit."""
    evicted: list[str]


class Pager:
    def __init__(
        self, window: int, policy: Policy = UTILITY, *, target: Target = None, batch: float = 0
    ) -> None:
        """`batch` is the share of the target that is freed whenever anything must go."""
        self.window, self._batch, self._calibrates = window, batch, target == "auto"
        self.budget = self.target = min(window, target) if isinstance(target, int) else window
        """`budget` is never passed. `target` is what eviction aims at: less, if calibrated."""
        self._table, self._locality, self._meter, self._tick = Table(policy), Locality(), Meter(), 0

    @property
    def slots(self) -> Mapping[str, Slot]:
        return self._table.slots

    @property
    def resident(self) -> Mapping[str, Slot]:
        """In the order in which they came in, so that a prompt built from it grows at its end."""
        return self._table.resident

    def map(
        self,
        name: str,
        tokens: int,
        *,
        ring: int = 2,
        importance: float = 0.5,
        tainted: bool = False,
        load: bool = False,
    ) -> list[str]:
        """Make a page known, or describe it anew. It comes in if `load`, or if it is in ring 0."""
        slot = self.slots.get(name) or Slot(name, tokens)
        if slot.ring == 0 != ring:
            raise Denied(f"the page {name!r} is in ring 0, and cannot leave it")
        slot = replace(slot, tokens=tokens, ring=ring, importance=importance, tainted=tainted)
        if load or (ring == 0 and (slot.prefetched or not slot.resident)):
            return self._bring([slot])
        evicted = self._make_room([slot]) if slot.resident else []
        self._table.put(slot)
        return evicted

    def unmap(self, name: str) -> None:
        """Forget a page, whatever its ring or pin: one that was erased cannot stay."""
        self._table.remove(name)
        self._locality.working.pop(name, None)

    def outdate(self, name: str, why: Outdated) -> None:
        """Its source has changed, which is a conflict if a rival wrote it. Its next use faults."""
        if (slot := self._table[name]).used or slot.resident:
            self._table.put(replace(slot, outdated=why))

    def use(self, names: Iterable[str], *, missed: bool = False) -> Used:
        """Bring these in together. `missed` says that the model asked for them as if it had none,
        which is a silent fault for a page that its last prompt held."""
        slots, faults = [self._table[name] for name in dict.fromkeys(names)], {}
        for slot in slots:
            overlooked = missed and slot.loaded <= self._meter.prompted
            if fault := slot.fault or ("silent" if overlooked else None):
                faults[slot.name] = fault
        evicted = self._bring([replace(slot, uses=slot.uses + 1) for slot in slots])
        for slot in slots:
            self._meter.open.count(faults.get(slot.name))
        return Used(faults, evicted)

    def count(self, fault: Fault) -> None:
        """A fault that only the caller can see, such as a query that found no page."""
        self._meter.open.count(fault)

    def count_safety_event(self) -> None:
        self._meter.open.safety_events += 1

    def pin(self, names: Iterable[str], steps: int | None = None) -> list[str]:
        """Bring these in, and keep them for the next `steps` prompts, or until unpinned."""
        until = FOREVER if steps is None else min(FOREVER, self._locality.step + max(1, steps))
        slots = [self._table[name] for name in dict.fromkeys(names)]
        return self._bring([replace(slot, pinned_until=until) for slot in slots])

    def unpin(self, name: str) -> None:
        self._table.put(replace(self._table[name], pinned_until=0))

    def evict(self, names: Iterable[str]) -> list[str]:
        slots = [self._table[name] for name in dict.fromkeys(names)]
        for slot in slots:
            if slot.ring == 0:
                raise Denied(f"the page {slot.name!r} is in ring 0, which is never evicted")
            if slot.pinned:
                raise Denied(f"the page {slot.name!r} is pinned; unpin it first")
        return [self._put_out(slot) for slot in slots if slot.resident]

    def prefetch(self, name: str, confidence: float = 1) -> bool:
        """Whether it is resident now. A guess takes only free room, and is the first to go."""
        slot = self._table[name]
        fits = self._table.resident_tokens + slot.tokens <= self.target
        if not slot.resident and fits and confidence >= LIKELY:
            self._table.put(replace(self._loaded(slot), prefetched=True))
        return name in self.resident

    def revoke(self) -> list[str]:
        """Take back every prefetched page that was not used."""
        return self.evict([name for name, slot in self.resident.items() if slot.prefetched])

    def begin_phase(self) -> None:
        """From now on, phases are as announced, and none is detected."""
        self._locality.phase, self._locality.marked = self._locality.phase + 1, True

    def step(self) -> list[str]:
        """The resident pages have gone into a prompt."""
        table, locality = self._table, self._locality
        working = [slot for name in locality.working if not (slot := self.slots[name]).pinned]
        live = table.pinned_tokens + sum(slot.tokens for slot in working if slot.resident)
        locality.advance(self._meter.close(table.resident_tokens, live, self._tick))
        for name in [name for name, until in table.expiring.items() if until <= locality.step]:
            self.unpin(name)
        if self._calibrates and locality.step > SPAN:
            room = max(self.window // 16, round(sum(slot.tokens for slot in working) / FILL), 1)
            self.target = min(self.window, table.pinned_tokens + room)
        evicted = self._make_room([])
        if table.ranking.policy.sweeps and not self._batch:
            evicted += self._shrink(self.target * NEARLY_FULL, locality.working, sweeping=True)
        return evicted

    def stats(self, last_steps: int | None = None) -> Stats:
        table, now = self._table, self._now()
        return Stats(
            table.ranking.policy.name,
            now.step,
            now.phase,
            now.thrashing,
            self.window,
            self.target,
            pages=len(self.slots),
            resident_pages=len(self.resident),
            resident_tokens=table.resident_tokens,
            pinned_tokens=table.pinned_tokens,
            working_set_tokens=sum(self.slots[name].tokens for name in self._locality.working),
            tally=self._meter.total(last_steps),
        )

    def fork(self) -> "Pager":
        """A copy that shares every slot until it changes it, and counts from nothing."""
        child = copy(self)
        child._table, child._locality = self._table.copy(), self._locality.copy()
        child._meter = Meter(prompted=self._meter.prompted)
        return child

    def snapshot(self) -> State:
        return State(
            list(self.slots.values()), self._locality.copy(), self._meter.copy(), self.target
        )

    def restore(self, state: State) -> list[str]:
        """Become as `state` was, within this pager's own budget."""
        table = Table(self._table.ranking.policy, state.slots)
        table.check([], self.budget)
        self._table, self._locality, self._meter = table, state.locality.copy(), state.meter.copy()
        ticks = (max(slot.used, slot.queued) for slot in state.slots)
        self._tick = max(state.meter.prompted, max(ticks, default=0))
        self.target = min(self.budget, state.target) if self._calibrates else self.budget
        return self._make_room([])

    def _bring(self, slots: list[Slot]) -> list[str]:
        evicted = self._make_room(slots)
        step, phase = self._locality.step, self._locality.phase
        for slot in slots:
            if slot.fault:
                slot = self._loaded(slot)
            else:
                self._tick += 1
            self._table.put(
                replace(slot, prefetched=False, used=self._tick, used_step=step, phase=phase)
            )
            self._locality.touch(slot.name)
        return evicted

    def _loaded(self, slot: Slot) -> Slot:
        self._tick += 1
        self._meter.open.loads += 1
        self._meter.open.loaded_tokens += slot.tokens
        loaded = slot.loaded if slot.resident else self._tick  # A new version keeps its place.
        return replace(slot, resident=True, outdated=None, loaded=loaded, queued=self._tick)

    def _make_room(self, slots: list[Slot]) -> list[str]:
        added = self._table.check(slots, self.budget)
        if self._table.resident_tokens + added <= self.target:
            return []
        return self._shrink(self.target * (1 - self._batch) - added, {slot.name for slot in slots})

    def _shrink(self, goal: float, keep: Container[str], *, sweeping: bool = False) -> list[str]:
        table, now, kept, evicted = self._table, self._now(), [], []
        while table.resident_tokens > goal and (slot := table.ranking.pop(now)):
            if slot.name in keep or (sweeping and slot.prefetched):
                kept.append(slot)
                if sweeping and not slot.prefetched:
                    break  # The policy thinks more of every page that is left.
            elif table.ranking.policy.second_chance and slot.used > slot.queued:
                self._tick += 1
                table.put(replace(slot, queued=self._tick))
            else:
                evicted.append(self._put_out(slot))
        for slot in kept:
            table.ranking.add(slot)
        return evicted

    def _put_out(self, slot: Slot) -> str:
        self._table.put(replace(slot, resident=False, prefetched=False))
        self._meter.open.evictions += 1
        return slot.name

    def _now(self) -> Now:
        return Now(self._locality.step, self._locality.phase, self.target, self._locality.thrashing)
