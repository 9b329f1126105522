"""Memory: one namespaced store, with versions, compare-and-swap and checkpoints. No I/O.

The log is the ledger's history, and this is its head. Values stay sealed: an entry holds only a
reference. Restoring a checkpoint undoes nothing in the log. It writes the old values again.
"""

from bisect import bisect_left, insort
from heapq import heappop, heappush
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Conflict, Denied, Invalid, Refusal
from hkos.abi.tasks import Labels, Rights, Task
from hkos_tcb.invariant import invariant

KEPT_VERSIONS, SCAN_KEYS = 32, 256


class Entry(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    reference: str | None = None
    version: int = 0
    labels: Labels = {}
    writer: str = ""
    at_ns: int = 0
    expires_ns: int = 0
    about: str | None = None


_ABSENT = Entry()


class Checkpoint(Struct):
    state: Entry
    owner: str
    """The agent's own namespace. Shared keys have other readers, and are never put back."""
    line: str
    before: dict[str, Entry] = {}
    """What each key held until that line first wrote it, between this checkpoint and the next."""


class Ledger(Struct, dict=True):
    version: int = 0
    entries: dict[str, Entry] = {}
    history: dict[str, list[Entry]] = {}
    expiring: list[tuple[int, str]] = []
    scratch: dict[str, set[str]] = {}
    """The keys that end with each task."""
    checkpoints: dict[str, Checkpoint] = {}
    lines: dict[str, list[str]] = {}
    """The checkpoints of a task, and of each task that carried on from one, oldest first."""
    latest: dict[str, str] = {}
    """The checkpoint that each task last took or restored."""
    written_by: dict[str, str] = {}
    """The line that last wrote each key."""
    erased: dict[int, None] = {}
    """The slots of the last erasure of keys. A write sealed under one may yet be on its way."""

    def __post_init__(self) -> None:
        self._sorted: list[str] = []  # Made by the first scan, so that a start need not sort.

    def get(self, key: str, now_ns: int = 0) -> Entry:
        entry = self.entries.get(key, _ABSENT)
        return entry if entry.reference and not 0 < entry.expires_ns <= now_ns else _ABSENT

    def earlier(self, key: str, version: int, now_ns: int) -> Entry:
        kept = self.entries.get(key, _ABSENT), *reversed(self.history.get(key, ()))
        # An expiry ends the history too, whether or not a write has swept it yet.
        live = takewhile(lambda entry: not 0 < entry.expires_ns <= now_ns, kept)
        return next((entry for entry in live if entry.version < version), _ABSENT)

    def keys(self, prefix: str, after: str) -> list[str]:
        """The next few, deleted ones too."""
        self._sorted = self._sorted or sorted(self.entries)
        first = bisect_left(self._sorted, max(prefix, f"{after}\0" if after else ""))
        return [key for key in self._sorted[first : first + SCAN_KEYS] if key.startswith(prefix)]

    def decide_write(
        self, key: str, if_version: int | None, expires_ns: int = 0, now_ns: int = 0
    ) -> ev.Wrote | Refusal:
        if if_version not in (None, has := self.get(key, now_ns).version):
            return Conflict.because(f'"{key}" is at version {has}, not {if_version}; read it again')
        return ev.Wrote(key, self.version + 1, expires_ns)

    def decide_restore(self, task: Task, id: str | None) -> ev.Restored | Refusal:
        id = id or self.latest.get(task.id, "")
        point = self.checkpoints.get(id)
        # A child may be narrower than whoever took a checkpoint, so it gets only its own.
        mine = point and (point.state.writer == task.id or not task.ancestors)
        if not (point and mine and point.owner == f"{task.domain}/{task.agent}/"):
            return Invalid.because(f'this task has no checkpoint "{id}"; pass what checkpoint gave')
        if point.state.writer == task.id and self._line(task.id) != point.line:
            return Invalid.because("this task has gone on from another's checkpoint since that one")
        keys, rights = self._undo(point), Rights(task.capabilities)
        if barred := next((key for key in keys if not rights.find("write", key)), None):
            return Denied.because(f'restoring would write "{barred}", which this task may not')
        return ev.Restored(id, {key: n for n, key in enumerate(keys, self.version + 1)})

    def apply(self, record: ev.Record) -> None:
        match record.event:
            case ev.Wrote() as wrote:
                value = record.sealed["value"][0] if record.sealed else None
                about = record.sealed["about"][0] if "about" in record.sealed else None
                # An erasure has overtaken it, so it ends at once.
                late = self.erased and value and ev.slot_of(value) in self.erased
                stamp = record.labels, record.task, record.at_ns, 1 if late else wrote.expires_ns
                self._put(wrote.key, Entry(value, wrote.version, *stamp, about))
            case ev.Cleared(key=key, version=version) if self.get(key).version == version:
                self.entries[key] = replace(self.get(key), labels={})
            case ev.Erased(keys=keys, slots=slots) if keys:
                self.erased = dict.fromkeys(slots)
                for key in keys:
                    self._disown(key, self.written_by.pop(key, ""))
                    self.history.pop(key, None)
                    if not (head := self.get(key).reference) or ev.slot_of(head) in self.erased:
                        self._drop(key)
            case ev.TaskEnded(tasks=tasks) | ev.KeyRevoked(tasks=tasks):
                for key in [key for task in tasks for key in self.scratch.pop(task, ())]:
                    self._drop(key)
            case ev.Checkpointed():
                line = self._line(record.task) or record.call
                state = Entry(record.sealed["state"][0], self.version, record.labels, record.task)
                point = Checkpoint(state, f"{record.domain}/{record.agent}/", line)
                self.checkpoints[record.call], self.latest[record.task] = point, record.call
                self.lines.setdefault(line, []).append(record.call)
            case ev.Restored(checkpoint=id, versions=versions):
                undo, self.latest[record.task] = self._undo(self.checkpoints[id]), id
                for key, version in versions.items():
                    old = undo.get(key, _ABSENT)  # It may have been erased meanwhile.
                    self._put(key, replace(old, version=version, writer=record.task))

    def _line(self, task: str) -> str:
        return self.checkpoints[self.latest[task]].line if task in self.latest else ""

    def _undo(self, point: Checkpoint) -> dict[str, Entry]:
        undo: dict[str, Entry] = {}
        for later in map(self.checkpoints.__getitem__, reversed(self.lines[point.line])):
            undo |= later.before
            if later is point:
                break
        return undo

    def _put(self, key: str, entry: Entry) -> None:
        invariant(entry.version == self.version + 1, "versions rise")
        line, earlier = self._line(entry.writer), self.written_by.pop(key, "")
        if earlier != line:  # Putting this key back would now undo another task's write.
            self._disown(key, earlier)
        if line and key.startswith((last := self.checkpoints[self.lines[line][-1]]).owner):
            last.before.setdefault(key, self.get(key))
            self.written_by[key] = line
        if old := self.entries.get(key):
            self.history[key] = [*self.history.get(key, [])[1 - KEPT_VERSIONS :], old]
        elif self._sorted:
            insort(self._sorted, key)
        self.entries[key], self.version = entry, entry.version
        if key[0] == "~":
            self.scratch.setdefault(key[1 : key.index("/")], set()).add(key)
        if entry.expires_ns:
            heappush(self.expiring, (entry.expires_ns, key))
        while self.expiring and self.expiring[0][0] <= entry.at_ns:
            expires_ns, key = heappop(self.expiring)
            if self.get(key).expires_ns == expires_ns:
                self._drop(key)

    def _disown(self, key: str, line: str) -> None:
        for id in self.lines.get(line, ()):
            self.checkpoints[id].before.pop(key, None)

    def _drop(self, key: str) -> None:
        self.history.pop(key, None)
        if self.entries.pop(key, None) and self._sorted:
            del self._sorted[bisect_left(self._sorted, key)]
