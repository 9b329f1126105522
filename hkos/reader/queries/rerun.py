"""What a rerun asks of the log."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from hkos.reader.queries import Query
from hkos_userland.forensics.recording import Recording, recording
from hkos_userland.forensics.view import View


class Recorded(Query[Recording], frozen=True):
    tasks: Annotated[list[str], Meta(min_length=1, max_length=256)]

    def rows(self, view: View) -> Iterator[Recording]:
        yield recording(view, self.tasks)
