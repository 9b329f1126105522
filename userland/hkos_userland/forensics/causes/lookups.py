"""The narrow questions that are put to the log. None reads more of it than its answer needs."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.tasks import AT_MCP, Task
from hkos_userland.forensics.causes.graph import Gone
from hkos_userland.forensics.selection import Numbered, Selection
from hkos_userland.forensics.view import View

FIRST_STRIDE, STRIDE_GROWTH = 2048, 8
WRITES = ("Wrote", "Restored")


class Lookups:
    def __init__(self, view: View) -> None:
        self.view = view
        self._starts: dict[str, Numbered | None] = {}
        self._pooled: dict[str, bool] = {}
        self._calls: dict[str, list[Numbered]] = {}

    def back(self, selection: Selection, last: int) -> Iterator[Numbered]:
        """Newest first, in strides that lengthen, so that stopping early saves the rest."""
        stride, floor = FIRST_STRIDE, selection.first or 1
        while last >= floor:
            first = max(floor, last - stride + 1)
            yield from reversed([*self.view.records(replace(selection, first=first, last=last))])
            last, stride = first - 1, stride * STRIDE_GROWTH

    def numbered(self, seq: int) -> Numbered | None:
        return next(self.view.records(Selection(first=seq, last=seq)), None)

    def of_call(self, call: str, *kinds: type[ev.Event]) -> list[Numbered]:
        if call not in self._calls:
            self._calls[call] = [*self.view.records(Selection(calls=(call,)))] if call else []
        return [each for each in self._calls[call] if isinstance(each[1].event, kinds or ev.Event)]

    def learn_starts(self, tasks: Iterable[str]) -> None:
        if wanted := tuple({*tasks} - self._starts.keys()):
            self._starts |= dict.fromkeys(wanted)
            for seq, record in self.view.records(Selection(tasks=wanted, kinds=("TaskStarted",))):
                self._starts[record.task] = seq, record

    def start(self, task: str) -> Numbered | None:
        """A conversation of one request has none."""
        self.learn_starts([task])
        return self._starts[task]

    def task(self, id: str) -> Task | None:
        start = self.start(id)
        return start[1].event.task if start and isinstance(start[1].event, ev.TaskStarted) else None

    def lineage(self, id: str) -> list[str]:
        """From its root down to itself."""
        task = self.task(id)
        return [*(task.ancestors if task else ()), id]

    def pooled(self, id: str) -> bool:
        """Whether this is the task that takes a key's calls at /mcp, from all its conversations."""
        if id not in self._pooled:
            start = self.start(id)
            self._pooled[id] = bool(start and self.view.payloads(start[1]).get("goal") == AT_MCP)
        return self._pooled[id]

    def confined(self, id: str) -> bool:
        """A run is one task at every door."""
        task = self.task(id)
        return bool(task and task.confined)

    def write(self, key: str, version: int, last: int) -> Numbered | None:
        for seq, record in self.back(Selection(key=key, kinds=WRITES), last):
            if (found := version_of(record, key)) <= version:
                return (seq, record) if found == version else None
        return None

    def put_back(self, key: str, seq: int, restore: ev.Record) -> Numbered | None:
        """The write whose value a restore gave `key` again: the last that it did not undo."""
        assert isinstance(restore.event, ev.Restored)
        for taken, checkpoint in self.of_call(restore.event.checkpoint, ev.Checkpointed):
            restores = Selection(agent=restore.agent, kinds=("Restored",), first=taken, last=seq)
            line = {checkpoint.task} | {
                record.task
                for _, record in self.view.records(restores)
                if getattr(record.event, "checkpoint", "") == checkpoint.call
            }
            writes = self.back(Selection(key=key, kinds=WRITES), seq - 1)
            return next((w for w in writes if w[0] < taken or w[1].task not in line), None)
        return None

    def why_missing(self, domain: str) -> Gone:
        return "retired" if self.view.retired() and self.view.viewer.sees(domain) else "absent"


def version_of(record: ev.Record, key: str) -> int:
    match record.event:
        case ev.Wrote(version=version) | ev.Read(version=version) | ev.Cleared(version=version):
            return version
        case ev.Restored(versions=versions):
            return versions[key]
    return 0
