"""Reads the log of a state folder, checking it on the way. The kernel may be up or down."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice

from hkos.abi.errors import Invalid, KernelError
from hkos.home import Home
from hkos_tcb import snapshots
from hkos_tcb.chain import Checkpoint, Corrupt
from hkos_tcb.store import Store
from hkos_tcb.vault import Erased, Vault
from hkos_userland.forensics.index.search import Index
from hkos_userland.forensics.selection import ALL, Numbered, Selection
from hkos_userland.forensics.source import Gone, Missing, Source
from hkos_userland.forensics.state import State
from hkos_userland.forensics.verification import Verified, verify


class Reader(Source):
    def __init__(self, home: Home) -> None:
        self._home = home

    def checkpoint(self) -> Checkpoint:
        return Store(self._home).checkpoint()

    def retired(self) -> int:
        return self._index.start.length

    def records(self, selection: Selection = ALL) -> Iterator[Numbered]:
        return self._index.records(selection)

    def state(self, at: int | None = None) -> State:
        if at is not None and (at := at or self.retired()) < self.retired():
            raise Invalid(f"record {at} is retired; the oldest state is after {self.retired()}")
        start = snapshots.load(store := Store(self._home), at)
        rest = islice(store.records(), None if at is None else at - start.chain.length)
        return State(enumerate(rest, start.chain.length + 1), start)

    def plain(self, reference: str) -> bytes:
        try:
            return self._unseal(reference)
        except Corrupt:
            # A live kernel may have made the key, or begun the file, since they were listed.
            del self._vault
            return self._unseal(reference)

    def verify(self, *, payloads: bool = False) -> Verified:
        return verify(self._home, payloads=payloads)

    @cached_property
    def _index(self) -> Index:
        return Index(self._home)

    @cached_property
    def _vault(self) -> Vault:
        return Vault(self._home)

    def _unseal(self, reference: str) -> bytes:
        try:
            return self._vault.unseal(reference)
        except Erased:
            raise Gone(Missing.ERASED) from None
        except Corrupt:
            if not self._home.keys.exists():
                raise Gone(Missing.LOCKED) from None
            raise


def has_log(home: Home) -> bool:
    return any(home.audit.glob("*")) or any(home.witness.glob("*"))


@contextmanager
def checking() -> Iterator[None]:
    try:
        yield
    except Corrupt as error:
        raise KernelError(f"the log does not verify: {error}") from None


@contextmanager
def reading(home: Home) -> Iterator[Reader]:
    if not has_log(home):
        raise Invalid(f"there is no log in {home.root}; hkos up starts one")
    with checking():
        yield Reader(home)
