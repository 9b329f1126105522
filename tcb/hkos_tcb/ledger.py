"""Memory: one namespaced store, with versions, compare-and-swap and checkpoints. No I/O.

The log is the ledger's history, and this is its head. Values stay sealed: an entry holds only a
reference. Restoring a checkpoint undoes nothing in the log. It writes the old values again.
"""

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Conflict, Denied, Invalid, Refusal
from hkos.abi.tasks import Labels, Rights, Task
from hkos_tcb.invariant import invariant


class Entry(Struct, frozen=True):
    reference: str | None = None
    version: int = 0
    labels: Labels = {}
    writer: str = ""


class Checkpoint(Struct):
    state: Entry
    owner: str
    """The agent's own namespace. Shared keys have other readers, and are never put back."""
    line: list["Checkpoint"]
    """The checkpoints of its task, and of each task that carried on from one, oldest first."""
    before: dict[str, Entry] = {}
    """What each key held until that line first wrote it, between this checkpoint and the next."""


class Ledger:
    def __init__(self) -> None:
        self.version = 0
        self.entries: dict[str, Entry] = {}
        self.checkpoints: dict[str, Checkpoint] = {}
        self._lines: dict[str, list[Checkpoint]] = {}
        self._written_by: dict[str, list[Checkpoint]] = {}
        self._latest: dict[str, str] = {}

    def get(self, key: str) -> Entry:
        entry = self.entries.get(key)
        return entry if entry and entry.reference else Entry()

    def decide_write(self, key: str, if_version: int | None) -> ev.Wrote | Refusal:
        if if_version not in (None, found := self.get(key).version):
            return Conflict.because(
                f'"{key}" is at version {found}, not {if_version}; read it again'
            )
        return ev.Wrote(key, self.version + 1)

    def decide_restore(self, task: Task, id: str | None) -> ev.Restored | Refusal:
        id = id or self._latest.get(task.id, "")
        point = self.checkpoints.get(id)
        # A child may be narrower than whoever took a checkpoint, so it gets only its own.
        mine = point and (point.state.writer == task.id or not task.ancestors)
        if not (point and mine and point.owner == f"{task.domain}/{task.agent}/"):
            return Invalid.because(f'this task has no checkpoint "{id}"; pass what checkpoint gave')
        if point.state.writer == task.id and self._lines[task.id] is not point.line:
            return Invalid.because("this task has gone on from another's checkpoint since that one")
        keys, rights = self._undo(point), Rights(task.capabilities)
        if barred := next((key for key in keys if not rights.find("write", key)), None):
            return Denied.because(f'restoring would write "{barred}", which this task may not')
        return ev.Restored(id, {key: n for n, key in enumerate(keys, self.version + 1)})

    def apply(self, record: ev.Record) -> None:
        match record.event:
            case ev.Wrote(key=key, version=version):
                self._put(
                    key, Entry(record.sealed["value"][0], version, record.labels, record.task)
                )
            case ev.Checkpointed():
                line = self._lines.setdefault(record.task, [])
                state = Entry(record.sealed["state"][0], self.version, record.labels, record.task)
                line.append(Checkpoint(state, f"{record.domain}/{record.agent}/", line))
                self.checkpoints[record.call], self._latest[record.task] = line[-1], record.call
            case ev.Restored(checkpoint=id, versions=versions):
                undo = self._undo(self.checkpoints[id])
                self._lines[record.task], self._latest[record.task] = self.checkpoints[id].line, id
                for key, version in versions.items():
                    self._put(key, replace(undo[key], version=version, writer=record.task))

    def _undo(self, point: Checkpoint) -> dict[str, Entry]:
        undo: dict[str, Entry] = {}
        for later in reversed(point.line):
            undo |= later.before
            if later is point:
                break
        return undo

    def _put(self, key: str, entry: Entry) -> None:
        invariant(entry.version == self.version + 1, "versions rise")
        line, earlier = self._lines.get(entry.writer), self._written_by.pop(key, None)
        if earlier is not line:
            # Putting this key back would now undo another task's write.
            for point in earlier or ():
                point.before.pop(key, None)
        if line and key.startswith(line[-1].owner):
            line[-1].before.setdefault(key, self.get(key))
            self._written_by[key] = line
        self.entries[key], self.version = entry, entry.version
