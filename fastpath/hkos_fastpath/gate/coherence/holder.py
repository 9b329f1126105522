"""A connection that may cache memory."""

from collections.abc import Callable
from dataclasses import dataclass

from hkos.abi.envelope import Envelope


@dataclass(eq=False, slots=True)
class Holder:
    send: Callable[[Envelope], None]
    flushed: Callable[[], bool]
    """Whether the operating system has taken all that was sent."""
    polls: bool
    """Whether it finds all that was flushed before it uses a copy. That takes a unix socket, and
    its own promise, which it may withdraw but not give again."""
    unread: int = 0
    """Recalls sent since it last asked for a lease."""
