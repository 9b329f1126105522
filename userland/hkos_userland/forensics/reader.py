"""Reads a log, checking it on the way. The kernel may be up or down."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from hkos.abi.errors import Invalid, KernelError
from hkos.home import Home
from hkos_tcb.chain import Checkpoint as Checkpoint
from hkos_tcb.chain import Corrupt
from hkos_tcb.store import Store
from hkos_tcb.vault import Vault
from hkos_userland.forensics.selection import ALL, Numbered, Selection
from hkos_userland.forensics.source import Source
from hkos_userland.forensics.state import State


class Verified(Struct, frozen=True):
    records: int
    unsigned: int
    """Records after the checkpoint. A cut among these would go unseen."""
    torn_bytes: int
    witness: str
    payloads: int | None


class Reader(Source):
    def __init__(self, home: Home, witness: Path | None = None, key: Path | None = None) -> None:
        self._home, self._witness, self._key = home, witness, key

    def checkpoint(self) -> Checkpoint:
        return Store(self._home, self._witness, self._key).checkpoint()

    def records(self, selection: Selection = ALL) -> Iterator[Numbered]:
        store = Store(self._home, self._witness, self._key)
        return selection.among(enumerate(store.records(), 1))

    def state(self, at: int | None = None) -> State:
        return State(self.records(Selection(last=at)))

    def plain(self, reference: str) -> bytes:
        try:
            return self._vault.unseal(reference)
        except Corrupt:
            # A live kernel may have made the key, or begun the file, since they were listed.
            del self._vault
            return self._vault.unseal(reference)

    def verify(self, *, payloads: bool = False) -> Verified:
        """Raises Corrupt, naming the first record that is wrong."""
        store = Store(self._home, self._witness, self._key)
        signed = store.checkpoint()
        for _ in store.chain.follow(store.segments().lines(), signed):
            pass
        length, opened = store.chain.length, self._verify_payloads() if payloads else None
        return Verified(
            length, length - signed.length, store.chain.torn_bytes, str(store.witness), opened
        )

    def _verify_payloads(self) -> int:
        count = 0
        for seq, record in self.records():
            try:
                self.payloads(record)
            except Corrupt as error:
                raise Corrupt(f"record {seq}: {error}") from None
            count += sum(map(len, record.sealed.values()))
        return count

    @cached_property
    def _vault(self) -> Vault:
        return Vault(self._home)


def has_log(home: Home) -> bool:
    return any(home.audit.glob("*")) or any(home.witness.glob("*"))


@contextmanager
def reading(home: Home, witness: Path | None = None, key: Path | None = None) -> Iterator[Reader]:
    if not has_log(home) and not witness:
        raise Invalid(f"there is no log in {home.root}; hkos up starts one")
    try:
        yield Reader(home, witness, key)
    except Corrupt as error:
        raise KernelError(f"the log does not verify: {error}") from None
