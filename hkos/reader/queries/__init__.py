"""Every question that can be asked of the log.

To add one, derive it from `Query` in a module of this package: that is all that the client and the
reader process need. Its fields come from another user and are untrusted. Its rows must survive a
trip through JSON.
"""

from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Struct

from hkos_userland.forensics.view import View

Row = TypeVar("Row")


class Query(Struct, Generic[Row], frozen=True):
    def rows(self, view: View) -> Iterator[Row]:
        raise NotImplementedError
