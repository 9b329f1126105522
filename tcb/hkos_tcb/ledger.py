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


class Entry(Struct, frozen=True, array_like=True, gc=False):
    reference: str | None = None
    version: int = 0
    labels: Labels = {}
    writer: str = ""


class Checkpoint(Struct):
    state: Entry
    owner: str
    """The agent's own namespace. Shared keys have other readers, and are never put back."""
    line: str
    before: dict[str, Entry] = {}
    """What each key held until that line first wrote it, between this checkpoint and the next."""


class Ledger(Struct):
    version: int = 0
    entries: dict[str, Entry] = {}
    checkpoints: dict[str, Checkpoint] = {}
    lines: dict[str, list[str]] = {}
    """The checkpoints of a task, and of each task that carried on from one, oldest first."""
    latest: dict[str, str] = {}
    """The checkpoint that each task last took or restored."""
    written_by: dict[str, str] = {}
    """The line that last wrote each key."""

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
            case ev.Wrote(key=key, version=version):
                self._put(
                    key, Entry(record.sealed["value"][0], version, record.labels, record.task)
                )
            case ev.Checkpointed():
                line = self._line(record.task) or record.call
                state = Entry(record.sealed["state"][0], self.version, record.labels, record.task)
                point = Checkpoint(state, f"{record.domain}/{record.agent}/", line)
                self.checkpoints[record.call], self.latest[record.task] = point, record.call
                self.lines.setdefault(line, []).append(record.call)
            case ev.Restored(checkpoint=id, versions=versions):
                undo, self.latest[record.task] = self._undo(self.checkpoints[id]), id
                for key, version in versions.items():
                    self._put(key, replace(undo[key], version=version, writer=record.task))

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
        if earlier != line:
            # Putting this key back would now undo another task's write.
            for id in self.lines.get(earlier, ()):
                self.checkpoints[id].before.pop(key, None)
        if line and key.startswith((last := self.checkpoints[self.lines[line][-1]]).owner):
            last.before.setdefault(key, self.get(key))
            self.written_by[key] = line
        self.entries[key], self.version = entry, entry.version
