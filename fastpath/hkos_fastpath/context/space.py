"""One task's context: a state machine over its mappings and its pager. No I/O.

The pager knows names and sizes, and says which pages are resident. This adds where each page lies,
the rules of the rings, and the limits. An operation that is refused has changed nothing.
"""

from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from hkos.abi.errors import Denied, Invalid, OverBudget
from hkos.abi.policy import covers
from hkos.abi.syscalls.context import MAX_BYTES, MAX_PAGES, Stats
from hkos_fastpath.context import addresses
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.paging.locality import SPAN, Locality
from hkos_fastpath.context.paging.pager import State
from hkos_fastpath.context.paging.slots import Outdated
from hkos_fastpath.context.paging.tuning import Tuning
from hkos_fastpath.context.requests import Image, Mapping, Outcome


class Space:
    def __init__(self, tuning: Tuning, window: int) -> None:
        self._tuning, self.pager = tuning, tuning.pager(window)
        self.mappings: dict[str, Mapping] = {}
        """In the order in which they were mapped."""

    def apply(self, operation: op.AnyOperation) -> Outcome:
        try:
            return self._apply(operation)
        except Denied:
            self.pager.count_safety_event()
            raise

    def image(self) -> Image:
        state = self.pager.snapshot()
        now = state.locality
        return Image([*self.mappings.values()], state.slots, [], now.step, now.phase, now.marked)

    def readable_part(self, patterns: list[str]) -> Image:
        """For a child. Nothing is copied but the two lists."""
        whole = self.image()
        kept = [m for m in whole.mappings if m.own or any(covers(p, m.key) for p in patterns)]
        return replace(whole, mappings=kept)

    def load(self, image: Image) -> None:
        """Become as `image` was, but for ring 0, taint and statistics, which never go back."""
        rules = {name: mapping for name, mapping in self.mappings.items() if mapping.ring == 0}
        tainted = {mapping.key for mapping in self.mappings.values() if mapping.tainted}
        mappings = {m.name: replace(m, ring=3) if m.key in tainted else m for m in image.mappings}
        mappings |= rules
        _check_limits(len(mappings), mappings.values())
        known = {slot.name: slot for slot in image.slots} | {n: self.pager.slots[n] for n in rules}
        slots = [replace(known[n], ring=m.ring, tainted=m.tainted) for n, m in mappings.items()]
        recent = [slot for slot in slots if slot.used and slot.used_step >= image.step - SPAN]
        working = {s.name: s.used_step for s in sorted(recent, key=attrgetter("used_step"))}
        locality = Locality(image.step, image.phase, working, marked=image.marked)
        meter = replace(self.pager.snapshot().meter, prompted=0)
        self.pager.restore(State(slots, locality, meter, self.pager.target))
        self.mappings = dict(sorted(mappings.items(), key=lambda item: item[1].order))

    def _apply(self, operation: op.AnyOperation) -> Outcome:
        pager, names = self.pager, []
        match operation:
            case op.Find():
                found = addresses.resolve(operation.addresses, self.mappings)
                return Outcome([self.mappings[name] for name in found])
            case op.Place():
                self._place(operation.mapping, load=operation.load)
            case op.Amend():
                self._amend(operation.mapping, operation.why)
            case op.Lose():
                self._remove(operation.name)
                pager.count("stale")
            case op.Use():
                return self._use(operation)
            case op.Count(fault=None):
                pager.count_safety_event()
            case op.Count(fault=fault) if fault:
                pager.count(fault)
            case op.Pin(steps=0):
                for name in operation.names:
                    pager.unpin(name)
            case op.Pin():
                names = pager.pin(operation.names, operation.steps)
            case op.Evict():
                names = pager.evict(operation.names)
                if operation.drop:
                    names = [self._remove(name) for name in operation.names]
            case op.Prefetch():
                if operation.revoke:
                    pager.revoke()
                if operation.new_phase:
                    pager.begin_phase()
                names = [n for n in operation.names if pager.prefetch(n, operation.confidence)]
            case op.Fit():
                self._fit(operation.spare)
                return Outcome(self._in_order(), self._pinned())
            case op.Step():
                pager.step()
            case op.Measure():
                return Outcome(stats=self._stats(operation.last_steps))
            case op.Dump():
                return Outcome(image=self.image())
            case op.Load():
                self.load(operation.image)
        return Outcome(names=names)

    def _place(self, new: Mapping, *, load: bool) -> None:
        old = self.mappings.get(new.name)
        if old and old.ring == 0:
            raise Denied(f"the page {new.name!r} is in ring 0, which is never overwritten")
        _check_limits(len(self.mappings) + (not old), self._beside(new))
        last = next(reversed(self.mappings.values()), None)
        self._put(replace(new, order=old.order if old else last.order + 1 if last else 1), load)

    def _amend(self, new: Mapping, why: Outdated | None) -> None:
        old, slot = self.mappings[new.name], self.pager.slots[new.name]
        if old.ring == 0 and new != old:
            raise Denied(f"the page {new.name!r} is in ring 0, which is never changed")
        if new.size_bytes > old.size_bytes:
            _check_limits(len(self.mappings), self._beside(new))
        try:
            self._put(new, load=False)
        except OverBudget:
            if slot.pinned or not why:
                raise
            self.pager.evict([new.name])  # Its source has outgrown the window.
            self._put(new, load=False)
        if why:
            self.pager.outdate(new.name, why)

    def _put(self, new: Mapping, load: bool) -> None:
        old = self.mappings.get(new.name)
        promoted = new.ring == 1 and not (old and old.ring == 1)
        self.pager.map(
            new.name,
            new.tokens,
            ring=new.ring,
            importance=new.importance,
            tainted=new.tainted,
            load=load,
        )
        if promoted and new.name in self.pager.resident:
            self.pager.pin([new.name])
        self.mappings[new.name] = new

    def _use(self, use: op.Use) -> Outcome:
        if use.amended:  # Tried on a copy, so that all come in or none changes.
            trial = self.pager.fork()
            for mapping in use.amended:
                trial.map(mapping.name, mapping.tokens, ring=mapping.ring)
            trial.use(use.names)
        before = list(self.pager.resident)
        for mapping in use.amended:
            self._put(mapping, load=False)
        faults = self.pager.use(use.names, missed=use.missed).faults
        return Outcome(names=[n for n in before if n not in self.pager.resident], faults=faults)

    def _remove(self, name: str) -> str:
        self.pager.unmap(name)
        return self.mappings.pop(name).name

    def _fit(self, spare: int) -> None:
        stats = self.pager.stats()
        if stats.resident_tokens <= (room := stats.window - spare):
            return
        with suppress(OverBudget):
            if room > 0:
                narrower = self._tuning.pager(room)
                self.pager.evict(narrower.restore(self.pager.snapshot()))
                return
        raise OverBudget(
            f"this call's own {spare} tokens and {stats.pinned_tokens} of pinned pages are past the"
            f" context budget of {stats.window}; shorten it, or unpin or compact some pages"
        )

    def _in_order(self) -> list[Mapping]:
        """Ring 0, and then as they came in, so that a prompt grows at its end. Turns of a
        conversation only change places with each other, to stay in the order they were said."""
        resident = sorted(map(self.mappings.__getitem__, self.pager.resident), key=_past_ring_0)
        turns = iter(sorted((m for m in resident if m.turns and m.ring), key=attrgetter("order")))
        return [next(turns) if mapping.turns and mapping.ring else mapping for mapping in resident]

    def _pinned(self) -> list[str]:
        return [m.name for m in self._in_order() if self.pager.slots[m.name].pinned]

    def _beside(self, new: Mapping) -> Iterable[Mapping]:
        return (self.mappings | {new.name: new}).values()

    def _stats(self, last_steps: int | None) -> Stats:
        stats, resident = self.pager.stats(last_steps), [m.name for m in self._in_order()]
        figures: dict[str, Any] = {
            name: getattr(stats if hasattr(stats, name) else stats.tally, name)
            for name in Stats.__struct_fields__
            if name not in ("resident", "pinned")
        }
        return Stats(**figures, resident=resident, pinned=self._pinned())


def _past_ring_0(mapping: Mapping) -> bool:
    return mapping.ring > 0


def _check_limits(pages: int, mappings: Iterable[Mapping]) -> None:
    if pages > MAX_PAGES:
        raise Invalid(f"a context may have {MAX_PAGES} pages; evict some with drop=True")
    if sum(mapping.size_bytes for mapping in mappings) > MAX_BYTES:
        raise Invalid(f"a context's pages may have {MAX_BYTES >> 20} MB; evict some with drop=True")
