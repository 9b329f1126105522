"""A bundle as a source of records, for every command that reads a log."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG

from msgspec import json

from hkos.abi.errors import Invalid, KernelError
from hkos_tcb.chain import Checkpoint, Corrupt
from hkos_tcb.invariant import Halt
from hkos_tcb.snapshots import Snapshot
from hkos_userland.forensics.bundle import lines
from hkos_userland.forensics.bundle.checking import Checked
from hkos_userland.forensics.selection import ALL, Numbered, Selection
from hkos_userland.forensics.source import Gone, Missing, Source
from hkos_userland.forensics.state import State

_NONSENSE = (
    Halt,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)
"""Anybody can sign a bundle with a key of their own, and put in it what no kernel would write."""


def first_state(inherited: Snapshot | None) -> State:
    return State((), json.decode(json.encode(inherited or Snapshot()), type=Snapshot), whole=False)


class Bundle(Source):
    whole = False

    def __init__(self, checked: Checked) -> None:
        self._checked, self.proof = checked, checked.proof()
        self.tasks = set(checked.header.tasks)
        """Those whose records are all here. Of others there is only what `apply` needs."""

    def records(self, selection: Selection = ALL) -> Iterator[Numbered]:
        return selection.among(self._checked.records)

    def plain(self, reference: str) -> bytes:
        found = self._checked.payloads.get(reference, Missing.ABSENT)
        if isinstance(found, Missing):
            raise Gone(found)
        return found

    def state(self, at: int | None = None) -> State:
        if at and at < self.retired():
            raise Invalid(f"record {at} is retired; the oldest state is after {self.retired()}")
        state = first_state(self._checked.header.inherited)
        for _, record in self.records(Selection(last=at)):
            state.apply(record)
        return state

    def retired(self) -> int:
        inherited = self._checked.header.inherited
        return inherited.chain.length if inherited else 0

    def checkpoint(self) -> Checkpoint:
        return self._checked.header.checkpoint


@contextmanager
def opened(path: Path, checkpoint: Path | None = None, key: Path | None = None) -> Iterator[Bundle]:
    """All of it is checked first, and against `checkpoint` and the public `key` if given."""
    witness, keys = _outside(checkpoint, key)
    if not S_ISREG((found := path.stat()).st_mode) or found.st_size > lines.MAX_FILE_BYTES:
        raise Invalid(f"{path} is no bundle: give a file of up to {lines.MAX_FILE_BYTES >> 30} GB")
    try:
        with path.open("rb") as file:
            bundle = Bundle(Checked(file, witness, keys))
        bundle.state()
        yield bundle
    except Corrupt as error:
        raise KernelError(f"{path} does not verify: {error}") from None
    except _NONSENSE as error:
        why = f"its records are not such as a kernel writes ({repr(error)[:200]})"
        raise KernelError(f"{path} cannot be read: {why}; ask for a new export") from None


def _outside(point: Path | None, key: Path | None) -> tuple[Checkpoint | None, list[str] | None]:
    try:
        witness = json.decode(point.read_bytes(), type=Checkpoint) if point else None
        return witness, key.read_text().split() if key else None
    except ValueError as error:
        raise Invalid(f"the checkpoint or the public key cannot be read: {error}") from None
