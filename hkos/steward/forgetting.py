"""What it takes to erase keys of memory: their own slots, and those of the tasks that copied them.

The log says which tasks wrote or read a key. Only their payloads are searched for its text.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct, json

from hkos.abi import records as ev
from hkos.abi.errors import Invalid
from hkos.abi.pages import About
from hkos.abi.policy import covers
from hkos.abi.tasks import AT_MCP
from hkos.home import Home
from hkos.steward import erasure, lineage, orders
from hkos.steward.copies import Traces, words, words_of
from hkos_fastpath.gate.namespaces import said
from hkos_fastpath.memory.calls import VECTOR
from hkos_tcb.chain import Corrupt
from hkos_tcb.snapshots import Snapshot
from hkos_userland.forensics.causes.inquiry import POOL_NS
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.source import Gone


class Order(Struct, frozen=True):
    patterns: list[str]
    """Keys of the ledger. One that ends in `*` stands for many."""
    readers: bool = False
    """Erase every task that wrote or read one, whether or not a copy is found in it."""
    copies: bool = False
    """Erase the other keys in which a copy is found."""


class Forgetting(Struct, frozen=True):
    erasure: erasure.Erasure
    derived: list[str]
    """Those of its keys that were not asked for."""
    readers_left: list[str]
    """Roots that wrote or read one, and in whose payloads no copy was found."""
    copies_left: list[str]
    retired: int
    """How many records have left the log. Who read a key in those cannot be told."""


@dataclass
class _Tree:
    tasks: dict[str, None] = field(default_factory=dict)
    slots: set[int] = field(default_factory=set)
    references: set[str] = field(default_factory=set)
    writes: list[tuple[str, ev.Sealed]] = field(default_factory=list)
    touched: bool = False
    """If not, it is a conversation that may have been handed what its key read at /mcp."""


def foresee(home: Home, order: Order) -> Forgetting:
    orders.flush(home)
    state = orders.present(home)
    slots = lineage.memory(home, state)
    asked = {key for key in slots if any(covers(each, key) for each in order.patterns)}
    for pattern in order.patterns:
        if not any(covers(pattern, key) for key in asked):
            raise Invalid(
                f'memory has never held "{pattern}"; name a key as DOMAIN/AGENT/KEY or'
                " DOMAIN/shared/KEY, as hkos memory export does"
            )
    search = _Search(Reader(home), state)
    keys = {key for key in asked if erasure.intact(home, slots[key])}
    search.learn(keys)
    while True:
        trees = search.trees(keys)
        derived, copies = search.entries(trees, keys)
        if not (derived or (order.copies and copies)):
            break
        keys |= derived | (copies if order.copies else set())
    doomed = {
        root: tree
        for root, tree in trees.items()
        if (order.readers and tree.touched) or search.holds_copy(tree, keys)
        if erasure.intact(home, tree.slots)
    }
    tasks = [task for root, tree in doomed.items() for task in {root: None} | tree.tasks]
    all_slots = set[int]().union(*(slots[k] for k in keys), *(t.slots for t in doomed.values()))
    plan = erasure.plan(state, tasks, erasure.intact(home, all_slots), sorted(keys))
    left = (root for root, tree in trees.items() if tree.touched and root not in doomed)
    left = (root for root in left if erasure.intact(home, trees[root].slots))
    return Forgetting(plan, sorted(keys - asked), [*left], sorted(copies), search.log.retired())


class _Search:
    def __init__(self, log: Reader, state: Snapshot) -> None:
        self.log, self._state, self._traces = log, state, Traces()

    def learn(self, keys: set[str]) -> None:
        """The text of every version that can still be opened."""
        ledger = self._state.ledger
        kept = [each for key in keys for each in lineage.versions(ledger, key)]
        parts = {(entry.reference, entry.about) for entry in kept}
        for _, record in self.log.records(Selection(kinds=("Wrote",))):
            if isinstance(record.event, ev.Wrote) and record.event.key in keys:
                parts.add((_part(record.sealed, "value"), _part(record.sealed, "about")))
        for value, about in parts:
            self._traces.add([json.decode(self._open(value) or "null"), self._about(about).summary])

    def trees(self, keys: set[str]) -> dict[str, _Tree]:
        """By root."""
        touched: dict[str, dict[str, int]] = defaultdict(dict)
        for _, record in self.log.records(Selection(kinds=("Wrote", "Read"))):
            event = record.event
            if isinstance(event, ev.Wrote | ev.Read) and event.version and event.key in keys:
                touched[record.agent].setdefault(record.task, record.at_ns)
        return {
            root: tree
            for agent, tasks in touched.items()
            for root, tree in self._trees_of(agent, tasks).items()
        }

    def entries(self, trees: dict[str, _Tree], keys: set[str]) -> tuple[set[str], set[str]]:
        """Other keys that the trees wrote, in which the kernel put a copy, and in which they did.

        The first are snapshots of contexts.
        """
        derived, copies = set[str](), set[str]()
        for key, sealed in (write for tree in trees.values() for write in tree.writes):
            if key not in keys and key[0] != "~":
                about = self._about(_part(sealed, "about"))
                text = f"{words_of(self._open(_part(sealed, 'value')))} {words(about.summary)}"
                made = (bytes(raw) for name, raw in about.kernel.items() if name != VECTOR)
                if any(self._traces.found_in(words_of(each)) for each in made):
                    derived.add(key)
                elif self._traces.found_in(text):
                    copies.add(key)
        return derived, copies - derived

    def holds_copy(self, tree: _Tree, keys: set[str]) -> bool:
        def texts() -> Iterator[str]:
            return (words_of(self._open(each)) for each in tree.references)

        # Nothing records that such a conversation got the page, but the page names its key.
        names = set() if tree.touched else {words(said(key)) for key in keys}
        got_it = tree.touched or any(name in text for text in texts() for name in names)
        return got_it and any(map(self._traces.found_in, texts()))

    def _trees_of(self, agent: str, touched: dict[str, int]) -> dict[str, _Tree]:
        """`touched` has tasks, each with when it first wrote or read."""
        known, pooled = dict(self._state.capabilities.tasks), list[int]()
        for _, record in self.log.records(Selection(agent=agent, kinds=("TaskStarted",))):
            if isinstance(record.event, ev.TaskStarted):
                known[record.task] = record.event.task
                if record.task in touched and self.log.payloads(record).get("goal") == AT_MCP:
                    pooled.append(touched[record.task] - POOL_NS)
        roots = {id: task.ancestors[0] for id, task in known.items() if task.ancestors}
        trees = {roots.get(task, task): _Tree(touched=True) for task in touched}
        if pooled:
            talks = Selection(agent=agent, kinds=("Inferred", "Prompted"), since_ns=min(pooled))
            for _, record in self.log.records(talks):
                trees.setdefault(roots.get(record.task, record.task), _Tree())
        for _, record in self.log.records(Selection(agent=agent)):
            if tree := trees.get(roots.get(record.task, record.task)):
                tree.tasks[record.task] = None
                tree.slots.update(each.slot for each in lineage.claims(record) if not each.key)
                if isinstance(record.event, ev.Wrote):
                    tree.writes.append((record.event.key, record.sealed))
                if not isinstance(record.event, ev.Wrote) or record.event.key[0] == "~":
                    tree.references.update(*record.sealed.values())
        return trees

    def _about(self, reference: str | None) -> About:
        return json.decode(self._open(reference) or "{}", type=About)

    def _open(self, reference: str | None) -> bytes:
        """A damaged payload must not stand in the way of an erasure."""
        with suppress(Gone, Corrupt):
            return self.log.plain(reference) if reference else b""
        return b""


def _part(sealed: ev.Sealed, name: str) -> str | None:
    return sealed[name][0] if name in sealed else None
