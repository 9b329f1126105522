"""What each task had seen, rebuilt from the log, under the rules then and under others.

The gate knew things that the log does not, such as the exact order of concurrent calls, or what a
restart made it forget. So the record stands wherever the two rebuilds agree, and a verdict changes
only where the rules make the difference.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import convert, json
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.origins import Origin
from hkos.abi.pages import About
from hkos.abi.policy import Policy, closest
from hkos.abi.syscalls import memory
from hkos.abi.tasks import AT_MCP
from hkos_fastpath.provenance.findings import GUEST_S, Finding, find
from hkos_fastpath.provenance.sources import Sources
from hkos_fastpath.provenance.targets import prose, targets
from hkos_policies.schema import Tool
from hkos_tcb.ledger import Entry
from hkos_userland.forensics.prompts import system_prompt
from hkos_userland.forensics.replay.calls import Call
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.source import Gone, Source
from hkos_userland.forensics.state import State

MAX_UNREAD = 1000
VERSIONS_KEPT = 8
"""Of each memory key, since the record of a read may come after those of later writes."""


class _Value(NamedTuple):
    name: str
    reference: str
    labels: tuple[Iterable[str], Iterable[str]]
    about: str | None


@dataclass(eq=False, slots=True)
class _Tree:
    """A root task and its children. Its records are read only once a verdict hangs on them."""

    agent: str
    sources: tuple[Sources, Sources]
    key: str = ""
    pooled: bool = False
    last_ns: int = 0
    unread: list[tuple[ev.Record, _Value | None]] = field(default_factory=list)
    effects: dict[str, str] = field(default_factory=dict)
    """The tool of each that has no result yet."""
    prompted: str = ""


class Seen:
    def __init__(self, source: Source, state: State, other: Policy) -> None:
        """`state` follows the log."""
        self._source, self._state = source, state
        self._then, self._other = _tables(state.admission.policy), _tables(other)
        self._public = {name: rule.public for name, rule in other.tools.items()}
        self._alike = self._then == self._other
        self._trees: dict[str, _Tree] = {}
        self._writes = defaultdict[str, deque[Entry]](lambda: deque(maxlen=VERSIONS_KEPT))
        self._relabelled: dict[str, Iterable[str]] = {}
        """The labels that each stored value has under the other rules."""
        self._swept_ns = 0

    def note(self, record: ev.Record) -> None:
        """Once the state has applied it."""
        if isinstance(event := record.event, ev.Booted | ev.Reloaded):
            self._then.clear()  # In place, as the gate does it.
            self._then |= _tables(event.policy)
            self._alike = self._then == self._other
        if isinstance(event, ev.Cleared) and not (head := self._state.ledger.get(event.key)).labels:
            self._relabelled.pop(head.reference or "", None)
        if not record.task:
            return
        tree, ledger = self._tree(record), self._state.ledger
        value = None
        match event:
            case ev.TaskStarted(task=task) if not task.ancestors:
                tree.key = task.key
                tree.pooled = self._source.payloads(record).get("goal") == AT_MCP
            case ev.Wrote() | ev.Checkpointed() if record.sealed:  # A deletion stores nothing.
                if isinstance(event, ev.Wrote):
                    self._writes[event.key].append(ledger.get(event.key))
                (reference,) = record.sealed.get("value") or record.sealed["state"]
                self._relabelled.pop(reference, None)
                if not self._alike:
                    then, other = (each.labels for each in self._read(tree))
                    self._relabelled[reference] = _amended(record.labels, then, other)
            case ev.Read(key=key, version=version):
                entries = (
                    ledger.get(key),
                    *ledger.history.get(key, ()),
                    *self._writes.get(key, ()),
                )
                value = self._value(key, next((e for e in entries if e.version == version), None))
            case ev.Restored(checkpoint=id):
                value = self._value("a checkpoint", ledger.checkpoints[id].state)
        tree.unread.append((record, value))
        if len(tree.unread) > MAX_UNREAD:
            self._read(tree)
        self._sweep(record.at_ns)

    def otherwise(self, call: Call) -> tuple[Call, list[Origin]]:
        """The call as the gate would have put it under the other rules, and its origins there."""
        args, tool = json.decode(call.args or b"{}"), call.target
        rule, public = closest(self._other, tool), closest(self._public, tool)
        aimed = call.action == "call" and bool(targets(rule, args) or prose(rule, args))
        if not (aimed or (public and call.action == "call") or call.action == "connect"):
            return replace(call, untraced=False), []
        # The gate brings a task's labels up to date only for a verdict that hangs on them.
        was = closest(self._state.admission.policy.tools, tool)
        stamped = call.by_core or call.action == "connect" or (was and was.public)
        if self._alike and call.untraced is not None and (stamped or not public):
            return call, []
        then, other = self._find(call, args)
        labels = _amended(call.labels, then.labels, other.labels) if stamped else other.labels
        settled = call.untraced is not None and then.untraced == other.untraced
        untraced = call.untraced if settled else other.untraced
        return replace(call, untraced=untraced, labels=dict.fromkeys(labels, "")), other.origins

    def _find(self, call: Call, args: dict[str, object]) -> list[Finding]:
        tree, record = self._tree(call.record), call.record
        reply, _, nth = record.call.rpartition(".")
        self._read(tree)
        if nth and reply and tree.prompted != reply:
            # A reply is recorded at its end, which is after the calls in it.
            later = Selection(first=call.seq, calls=(reply,), kinds=("Inferred",))
            if found := next(iter(self._source.records(later)), None):
                self._feed_prompt(tree, found[1])
        rivals = [self._read(each) for each in self._rivals(tree, record.at_ns)]
        self._mark(tree, record.labels, *rivals)
        return [
            find(own, [pair[side] for pair in rivals], call.target, args)
            for side, own in enumerate(tree.sources)
        ]

    def _rivals(self, tree: _Tree, now_ns: int) -> list[_Tree]:
        """The open tasks of its key, from any of which a call at /mcp may have come."""
        if not tree.pooled:
            return []
        recent, live = now_ns - GUEST_S * 10**9, self._state.capabilities.tasks
        found = {
            each
            for id, each in self._trees.items()
            if each is not tree and each.agent == tree.agent
            if (id in live and each.key == tree.key) or (not each.key and each.last_ns > recent)
        }
        return sorted(found, key=lambda each: each.last_ns)

    def _read(self, tree: _Tree) -> tuple[Sources, Sources]:
        unread, tree.unread = tree.unread, []
        for record, value in unread:
            if not tree.pooled:  # Its labels are also those of its rivals.
                self._mark(tree, record.labels)
            with suppress(Gone):
                self._feed(tree, record, value)
        return tree.sources

    def _mark(self, tree: _Tree, labels: Iterable[str], *rivals: tuple[Sources, Sources]) -> None:
        """A label that nothing in the log explains came from elsewhere, under any rules."""
        for label in {*labels}.difference(*(then.labels for then, _ in (tree.sources, *rivals))):
            for sources in tree.sources:
                sources.mark(label)

    def _feed(self, tree: _Tree, record: ev.Record, value: _Value | None) -> None:
        event, call = record.event, record.call
        recalls = isinstance(event, ev.Invoked) and event.tool in memory.TOOLS and event.tool
        if recalls and not closest(self._then, recalls):
            return  # It gave what its reads gave, under their labels.
        self._feed_prompt(tree, record)
        parts = {
            name: self._source.plain(record.sealed[name][0])
            for name in record.sealed.keys() & {"goal", "args", "result", "reply"}
        }
        if isinstance(event, ev.Reserved):
            tree.effects[call] = event.tool
        tool = tree.effects.pop(call, "") if isinstance(event, ev.Settled) else ""
        for side, sources in enumerate(tree.sources):
            if "args" in parts and "." not in call and "appeal" not in record.sealed:
                sources.add_call(parts["args"], call)
            match event:
                case ev.TaskStarted() if "goal" in parts:
                    sources.add_goal(_goal(parts["goal"]))
                case ev.Inferred() if "options" in record.sealed and "reply" in parts:
                    sources.add_model(parts["reply"], call)
                case ev.Invoked() if "result" in parts:
                    sources.add_result(event.tool, parts["result"], call, failed=event.failed)
                case ev.Settled(outcome=outcome) if "result" in parts:
                    sources.add_result(tool, parts["result"], call, failed=outcome != "committed")
                case ev.Connected(host=host):
                    sources.add_channel(host, call)
                case _ if value:
                    for plain in self._texts(value):
                        sources.add_memory(value.name, plain, [*value.labels[side]], call)

    def _texts(self, value: _Value) -> Iterator[bytes]:
        yield self._source.plain(value.reference)
        if value.about and (
            words := json.decode(self._source.plain(value.about), type=About).words
        ):
            yield json.encode(words)

    def _feed_prompt(self, tree: _Tree, record: ev.Record) -> None:
        if "options" not in record.sealed:  # Embeddings and counts have none, and tell nothing.
            return
        with suppress(Gone):
            history = list(map(self._source.plain, record.sealed["prompt"]))
            system = system_prompt(record, self._source.plain)
            for sources in tree.sources:
                sources.add_history(history, system, record.call)
            tree.prompted = record.call

    def _value(self, name: str, entry: Entry | None) -> _Value | None:
        if not (entry and entry.reference):
            return None
        other = self._relabelled.get(entry.reference, entry.labels)
        return _Value(name, entry.reference, (entry.labels, other), entry.about)

    def _tree(self, record: ev.Record) -> _Tree:
        if record.task not in self._trees:
            task = self._state.capabilities.tasks.get(record.task)
            root = task.root if task else record.task
            if root not in self._trees:
                sources = Sources(self._then), Sources(self._other)
                self._trees[root] = _Tree(record.agent, sources, task.key if task else "")
            self._trees[record.task] = self._trees[root]
        tree = self._trees[record.task]
        tree.last_ns = max(tree.last_ns, record.at_ns)
        return tree

    def _sweep(self, now_ns: int) -> None:
        stale_ns, live = now_ns - GUEST_S * 10**9, self._state.capabilities.tasks
        if self._swept_ns < stale_ns:
            self._swept_ns = now_ns
            self._trees = {
                id: tree
                for id, tree in self._trees.items()
                if id in live or tree.last_ns > stale_ns
            }


def _tables(policy: Policy) -> dict[str, Tool]:
    return {name: convert(rule.tracing, Tool) for name, rule in policy.tools.items()}


def _amended(recorded: Iterable[str], then: set[str], other: set[str]) -> set[str]:
    return {*recorded} - (then - other) | (other - then)


def _goal(text: bytes) -> str:
    """That of a run is its command."""
    match json.decode(text):
        case {"command": list() as words}:
            return "\n".join(map(str, words))
        case goal:
            return str(goal)
