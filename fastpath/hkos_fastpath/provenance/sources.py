"""What one task has seen, in order, and where a call's targets first appeared in it.

Work is put off until it is needed. Adding only queues bytes; asking for labels reads the queue;
tracing indexes what was read.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from hkos.abi.origins import Origin
from hkos.abi.policy import closest
from hkos.abi.tasks import CONFIDENTIAL, UNTRUSTED
from hkos_fastpath.provenance import documents, history, known, results, words
from hkos_fastpath.provenance.history import Kind, Seen, Waiting
from hkos_fastpath.provenance.index import Index, Place
from hkos_fastpath.provenance.results import labels_of_result
from hkos_fastpath.provenance.targets import prose, targets
from hkos_policies.schema import Tool

__all__ = ["Sources", "labels_of_result"]

ALIAS = "mcp__hkos__"
MAX_BYTES = 16 << 20
ENTRY_BYTES = 128
"""Charged for each entry besides its text, so that empty ones are bounded too."""
MAX_REMEMBERED = 200_000
MAX_SEARCH_BYTES = 256 << 20
"""For one trace. A call with so many targets that it needs more has the rest untraced."""
MAX_VALUE_CHARS = 1000

Entry = tuple[Seen, str, bool]
"""What was seen, in which call, and whether anything untrusted came before it."""


class Sources:
    def __init__(self, tools: dict[str, Tool]) -> None:
        self._tools = tools
        self._queue: list[tuple[Callable[[], Iterable[Seen]], str]] = []
        self._queued_bytes = self._kept_bytes = self._waiting_size = 0
        self._entries: list[Entry] = []
        self._taken: set[int] = set()
        self._waiting: dict[int, Waiting] = {}
        """By the hash of each history so far, the calls that it leaves unanswered."""
        self._labels: set[str] = set()
        self._distrusted: set[str] = set()
        self.recalled: set[str] = set()
        """The keys of memory whose text it holds."""
        self._sealed = False
        self._channel = ""
        self._reset_index()

    def add_goal(self, text: str) -> None:
        self._enqueue(lambda: [Seen("user", text)], len(text), "")

    def add_memory(self, key: str, value_json: bytes, labels: Collection[str], call: str) -> None:
        if (read := hash((key, value_json, *labels))) in self._taken:
            return
        self._taken.add(read)
        self.recalled.add(key)
        self._add("tainted" if UNTRUSTED in labels else "memory", value_json, call, key)
        if CONFIDENTIAL in labels:
            self.mark(CONFIDENTIAL)

    def add_result(self, tool: str, result_json: bytes, call: str, *, failed: bool = False) -> None:
        self._add("result", result_json, call, tool, failed)

    def add_model(self, said_json: bytes, call: str) -> None:
        self._enqueue(partial(history.read_reply, said_json), len(said_json), call)

    def add_call(self, args_json: bytes, call: str = "") -> None:
        """Arguments that a program passed, which are its own until it has read anything else."""
        self._add("program", args_json, call)

    def add_history(self, items: list[bytes], system: bytes | None, call: str) -> None:
        if system and hash(system) not in self._taken:
            self._taken.add(hash(system))
            self._enqueue(partial(history.read_system, system), len(system), call)
        chain = 0
        waiting: Waiting = []
        for item in items:
            chain, before = hash((chain, item)), waiting
            if chain in self._waiting:
                waiting = self._waiting[chain]
            else:
                waiting = self._waiting[chain] = []
                self._enqueue(partial(self._read_item, item, before, waiting), len(item), call)

    def add_channel(self, host: str, call: str) -> None:
        """The program has read from `host`, unseen. Any new message may be repeating that."""
        self._enqueue(lambda: [Seen("channel", "", host)], 0, call)

    def mark(self, label: str) -> None:
        self._enqueue(lambda: [Seen("label", label)], 0, "")

    def distrust(self, key: str) -> None:
        """What has been read of this memory key, or will be, is untrusted whatever its labels."""
        if key not in self._distrusted:
            self._distrusted.add(key)
            if any(seen.kind == "memory" and seen.name == key for seen, *_ in self._entries):
                self._reset_index()

    def seal(self) -> None:
        """Earlier content is lost, so any message may be repeating something untrusted."""
        self._sealed = True

    @property
    def size_bytes(self) -> int:
        return self._queued_bytes + self._kept_bytes

    @property
    def labels(self) -> set[str]:
        self._read()
        return set(self._labels)

    def trace(self, tool: str, args: dict[str, Any]) -> list[Origin]:
        rule = self._rule(tool)
        needed, free = targets(rule, args), prose(rule, args)
        if not (wanted := needed + free):
            return []
        self._read()
        self._update_index()
        origins, budget = [], MAX_SEARCH_BYTES
        found: dict[str | float, tuple[Place, str]] = {}
        for argument, value in wanted:
            text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            if value not in found:
                patterns = (p for p in (rule.known if rule else ()) if known.matches(p, text))
                if pattern := next(patterns, None):
                    found[value] = Place(True, "policy", pattern), ""
                elif budget > 0:
                    needles = words.needles(value)
                    budget -= len(needles) * len(self._index)
                    found[value] = self._index.first(needles) or (Place(False, "nowhere"), "")
            at, excerpt = found.get(value, (Place(False, "nowhere", "too many targets"), ""))
            trusted = at.trusted and not (self._sealed and at.source == "user")
            shown = text[:MAX_VALUE_CHARS]
            origins.append(Origin(argument, shown, trusted, at.source, at.name, at.call, excerpt))
        copied = (
            o for o in origins[len(needed) :] if not o.trusted and o.source in ("tool", "memory")
        )
        return [*origins[: len(needed)], *copied]

    def _rule(self, tool: str) -> Tool | None:
        return closest(self._tools, tool.removeprefix(ALIAS)) if tool else None

    def _add(self, kind: Kind, data: bytes, call: str, name: str = "", bad: bool = False) -> None:
        self._enqueue(
            lambda: [Seen(kind, data.decode(errors="replace"), name, bad)], len(data), call
        )

    def _enqueue(self, read: Callable[[], Iterable[Seen]], size: int, call: str) -> None:
        self._queue.append((read, call))
        self._queued_bytes += size + ENTRY_BYTES
        if self._queued_bytes > MAX_BYTES // 4:
            self._read()

    def _read(self) -> None:
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        for read, call in queue:
            for seen in read():
                # A repeat is never a first appearance, and clients repeat with small changes.
                if hash(seen) not in self._taken:
                    self._taken.add(hash(seen))
                    if seen.kind == "channel":
                        self._channel = seen.name
                    elif seen.kind == "user" and self._channel:
                        seen = Seen("foreign", seen.text, f"a message after {self._channel}")
                    self._entries.append((seen, call, UNTRUSTED in self._labels))
                    self._kept_bytes += len(seen.text) + ENTRY_BYTES
                    self._labels.update(self._labels_of(seen))
        if self._kept_bytes > MAX_BYTES:
            self._drop_oldest()
        # Forgetting these only costs reading a history again.
        if len(self._taken) > MAX_REMEMBERED:
            self._taken.clear()
        if self._waiting_size > MAX_REMEMBERED:
            self._waiting, self._waiting_size = {}, 0

    def _read_item(self, item: bytes, before: Waiting, after: Waiting) -> Iterator[Seen]:
        after += before
        yield from history.read_item(item, after)
        self._waiting_size += 1 + len(after)

    def _labels_of(self, seen: Seen) -> list[str]:
        if seen.kind != "result":
            tainting = seen.kind in ("tainted", "foreign", "channel")
            return [seen.text] if seen.kind == "label" else [UNTRUSTED] * tainting
        rule = self._rule(seen.name)
        text = "" if UNTRUSTED in self._labels else seen.text  # Parsing could add nothing.
        return results.split(rule, text, seen.failed).labels(rule)

    def _drop_oldest(self) -> None:
        dropped = 0
        while self._kept_bytes > MAX_BYTES // 2:  # Half, so that indexing again is amortised.
            self._kept_bytes -= len(self._entries[dropped][0].text) + ENTRY_BYTES
            dropped += 1
        del self._entries[:dropped]
        self.seal()
        self._reset_index()

    def _reset_index(self) -> None:
        self._index, self._indexed = Index(), 0
        self._rules: dict[str, Tool | None] = {}

    def _update_index(self) -> None:
        if any(self._rule(tool) != rule for tool, rule in self._rules.items()):
            self._reset_index()  # A field that the policy no longer trusts must stop vouching.
        for seen, call, tainted in self._entries[self._indexed :]:
            if seen.kind == "result":
                self._index_result(seen, call)
            elif seen.kind == "user":
                self._index.add([seen.text], Place(True, "user", "", call))
            elif place := _place(seen, call, tainted, self._distrusted):
                self._index.add(results.texts(documents.parse_json(seen.text)), place)
        self._indexed = len(self._entries)

    def _index_result(self, seen: Seen, call: str) -> None:
        rule = self._rules[seen.name] = self._rule(seen.name)
        parts, tool = results.split(rule, seen.text, seen.failed), seen.name.removeprefix(ALIAS)
        self._labels.update(parts.labels(rule))  # The rule may have changed since it was read.
        for field, texts in parts.trusted.items():
            self._index.add(texts, Place(True, "trusted field", f"{tool}.{field}", call))
        self._index.add(parts.untrusted, Place(False, "tool", tool, call))


def _place(seen: Seen, call: str, tainted: bool, distrusted: set[str]) -> Place | None:
    match seen.kind:
        case "memory" | "tainted":
            trusted = seen.kind == "memory" and seen.name not in distrusted
            return Place(trusted, "memory", seen.name, call)
        case "foreign":
            return Place(False, "tool", seen.name, call)
        case "model" | "program" if tainted:
            return Place(False, "model", "", call)
        case "program":
            return Place(True, "user", "the program", call)
    return None
