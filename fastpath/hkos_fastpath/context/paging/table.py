"""The page table: every slot, and the sums and orders that must change with them."""

from collections.abc import Iterable

from hkos.abi.errors import Invalid, OverBudget
from hkos_fastpath.context.paging.policies import Policy
from hkos_fastpath.context.paging.ranking import Ranking
from hkos_fastpath.context.paging.slots import FOREVER, Slot


class Table:
    def __init__(self, policy: Policy, slots: Iterable[Slot] = ()) -> None:
        self.slots = {slot.name: slot for slot in slots}
        self.resident: dict[str, Slot] = {}
        """In the order in which they came in."""
        self.expiring: dict[str, int] = {}
        """The pins that end, and when."""
        self.resident_tokens = self.pinned_tokens = 0
        self.ranking = Ranking(policy)
        for slot in sorted(self.slots.values(), key=lambda slot: slot.loaded):
            self._enter(slot)

    def __getitem__(self, name: str) -> Slot:
        if name not in self.slots:
            raise Invalid(f"the page {name!r} is not in this context; map it first")
        return self.slots[name]

    def check(self, slots: list[Slot], budget: int) -> int:
        """That these, as they are to be, fit beside the pinned pages. Gives the tokens they add."""
        before = [self.resident[slot.name] for slot in slots if slot.name in self.resident]
        pinned = self.pinned_tokens - sum(old.tokens for old in before if old.pinned)
        if (pinned := pinned + sum(slot.tokens for slot in slots if slot.pinned)) > budget:
            raise OverBudget(
                f"pinned pages and ring 0 would take {pinned} tokens, past the context budget of"
                f" {budget}; unpin or compact some"
            )
        if pinned + (asked := sum(slot.tokens for slot in slots if not slot.pinned)) > budget:
            raise OverBudget(
                f"{asked} tokens of pages do not fit a context budget of {budget}, of which"
                f" {pinned} are pinned; compact them, ask for fewer, or unpin some"
            )
        return sum(slot.tokens for slot in slots) - sum(old.tokens for old in before)

    def put(self, slot: Slot) -> None:
        if old := self.slots.get(slot.name):
            self._leave(old)
        self.slots[slot.name] = slot
        self._enter(slot)

    def remove(self, name: str) -> None:
        if old := self.slots.pop(name, None):
            self._leave(old)
            self.resident.pop(name, None)

    def copy(self) -> "Table":
        twin = Table(self.ranking.policy)
        twin.slots, twin.resident = self.slots.copy(), self.resident.copy()
        twin.expiring, twin.ranking = self.expiring.copy(), self.ranking.copy()
        twin.resident_tokens, twin.pinned_tokens = self.resident_tokens, self.pinned_tokens
        return twin

    def _enter(self, slot: Slot) -> None:
        if not slot.resident:
            self.resident.pop(slot.name, None)
            return
        self.resident[slot.name] = slot
        self.resident_tokens += slot.tokens
        if slot.pinned:
            self.pinned_tokens += slot.tokens
        else:
            self.ranking.add(slot)
        if 0 < slot.pinned_until < FOREVER:
            self.expiring[slot.name] = slot.pinned_until

    def _leave(self, slot: Slot) -> None:
        if slot.resident:
            self.resident_tokens -= slot.tokens
            self.pinned_tokens -= slot.tokens * slot.pinned
            self.ranking.discard(slot.name)
            self.expiring.pop(slot.name, None)
