"""The call by which an agent caches memory, and the messages that take its copies back.

These have the id 0. The gate sends `RECALL` with a list of tickets, whose copies may no longer be
used. It may follow that by `CONFIRM` with a number, which the client sends back as it came, once it
has acted on all that came before.
"""

from msgspec import Struct

from hkos.abi.syscalls.base import Count, Name, Row, Syscall

RECALL, CONFIRM = "recall", "confirm"

LEASE_NS = 1_000_000_000
BRIEF_LEASE_NS = 20_000_000
"""For a client whose word a writer must wait for, since an idle one never gives it."""


class Leased(Struct, frozen=True):
    page: bytes
    """A `Page`, or null."""
    lease_ns: int = 0
    """How long it may be used, from when it was asked for."""
    expires_ns: int = 0
    """The time of day at which the page ends, if it does."""


class MemLease(Syscall[Leased], frozen=True):
    key: Name
    domain: Name | None = None
    ticket: Count = 0
    """What a recall calls this lease. That may come before the answer does."""
    polls: bool = False
    """The client alone reads its socket, and uses a copy only while nothing waits there."""
    hits: Count | None = None
    """How many reads this task's last lease on the key served, if it had one. A rerun needs it."""


TABLE = {"mem_lease": Row(MemLease, "read", "fast path")}
