"""What memory holds."""

from collections.abc import Iterator

from msgspec import Struct

from hkos.abi.core import Value
from hkos.reader.queries import Query
from hkos_userland.forensics.view import View


class Kept(Struct, frozen=True):
    key: str
    entry: Value


class InMemory(Query[Kept], frozen=True):
    """In the order of the keys, and each key's versions newest first."""

    prefix: str = ""
    history: bool = False

    def rows(self, view: View) -> Iterator[Kept]:
        return (Kept(*each) for each in view.entries(self.prefix, history=self.history))
