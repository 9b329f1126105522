"""A hot record may be logged twice: the gate resends what a dying core did not acknowledge."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from hkos.abi.records import HotEvent
from hkos_userland.forensics.selection import Numbered

RECENT = 100_000
"""More records than the gate can have waiting for the core."""


class Recent(OrderedDict[object, None]):
    def add(self, item: object) -> None:
        self[item] = None
        if len(self) > RECENT:
            self.popitem(last=False)


def once(records: Iterable[Numbered]) -> Iterator[Numbered]:
    """Of a record that was logged twice, the first."""
    noted = Recent()
    for seq, record in records:
        if isinstance(record.event, HotEvent):
            if (mark := (record.call, record.at_ns, type(record.event))) in noted:
                continue
            noted.add(mark)
        yield seq, record
