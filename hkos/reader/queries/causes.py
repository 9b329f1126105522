"""What led to a record, and what it led to."""

from collections.abc import Iterator

from hkos.reader.queries import Query
from hkos_userland.forensics.causes import Graph, onward, why
from hkos_userland.forensics.view import View


class Why(Query[Graph], frozen=True):
    record: str
    forward: bool = False

    def rows(self, view: View) -> Iterator[Graph]:
        yield (onward if self.forward else why)(view, self.record)
