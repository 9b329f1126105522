"""One connection's copies of memory, each good for a lease unless the gate recalls it.

A copy is used only while nothing from the gate waits unread. So the gate need not hear back from a
client that is idle or stopped: its next read finds the recall, or the hang-up of a gate that died.
"""

import itertools
import os
import select
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import CLOCK_BOOTTIME, clock_gettime_ns, time_ns
from weakref import WeakValueDictionary

from msgspec import json, msgpack

from hkos import wire
from hkos.abi.envelope import Envelope
from hkos.abi.errors import Invalid
from hkos.abi.pages import Page
from hkos.abi.syscalls.coherence import CONFIRM, LEASE_NS, RECALL, Leased, MemLease
from hkos_userland.sdk.operations import Operation

CAPACITY_BYTES = 16 << 20
MAX_LINES = 16_384

Name = tuple[str, str, str | None]
"""A task, a key and its domain. A child has lines of its own, since it may have fewer rights."""
Copy = Callable[[], Page | None]
"""Makes the page anew, so that each caller may do as it likes with its own."""

_from_json = json.Decoder(Page | None).decode
_from_msgpack = msgpack.Decoder(Page | None).decode


@dataclass(slots=True)
class _Line:
    ticket: int
    until_ns: int
    """On a clock that runs on while the host is suspended."""
    copy: Copy | None = None
    expires_ns: int = 0
    size_bytes: int = 0
    hits: int = 0


class Cache:
    def __init__(self) -> None:
        self.receiving: set[object] = set()
        """Whoever may have taken a recall from the socket, and not yet passed it to `hear`."""
        self.leases = OrderedDict[int, _Line]()
        """Those that are held or asked for, by ticket, oldest first."""
        self._lines = OrderedDict[Name, _Line]()
        self._lock, self._tickets = threading.RLock(), itertools.count(1)
        self._poll, self._size_bytes = select.poll().poll, 0
        self._open = self._alone = self._forgetful = False
        _caches[id(self)] = self

    def attach(self, descriptor: int) -> None:
        (poller := select.poll()).register(descriptor, select.POLLIN)
        with self._lock:
            self.drop()
            self._poll, self._open, self._alone = poller.poll, True, True

    def detach(self) -> None:
        """Before the socket is closed, since its number may then be given to another."""
        with self._lock:
            self._open = False
            self.drop()

    def drop(self) -> None:
        with self._lock:
            for ticket in list(self.leases):
                self._end(ticket)

    def find(self, name: Name) -> Copy | None:
        with self._lock:
            try:
                line = self._lines.get(name)
            except TypeError:
                raise Invalid("a memory key, and its domain, must be text") from None
            # In the order in which a recall travels, so that none slips past.
            if not (line and line.copy) or self._poll(0) or self.receiving:
                return None
            if clock_gettime_ns(CLOCK_BOOTTIME) >= line.until_ns:
                return None
            if line.expires_ns and line.expires_ns <= time_ns():
                return None
            line.hits += 1
            return line.copy

    def ask(self, name: Name) -> Operation[Page | None]:
        """The call that reads the key, and fills its line."""
        with self._lock:
            hits = 0 if self._forgetful else None
            if last := self._lines.pop(name, None):
                hits = last.hits
                self._end(last.ticket)
            elif len(self._lines) >= MAX_LINES:
                self._end(self._lines.popitem(last=False)[1].ticket)
                self._forgetful = True
            line = self._lines[name] = _Line(next(self._tickets), clock_gettime_ns(CLOCK_BOOTTIME))
            if self._open:
                self.leases[line.ticket] = line
            call = MemLease(*name[1:], line.ticket, self._alone, hits)
        return Operation(call, partial(self._fill, line))

    def hear(self, message: Envelope) -> bytes | None:
        """Acts on a message that answers no call. Returns what to send back."""
        if message.kind == RECALL:
            with self._lock:
                for ticket in msgpack.decode(message.body, type=list[int]):
                    self._end(ticket)
        elif message.kind == CONFIRM and self._open:
            if not self._alone:
                self.drop()  # Another process may have taken the recall.
            return wire.frame(msgpack.encode(message))
        return None

    def _fill(self, line: _Line, answer: Leased) -> Page | None:
        page: Page | None = _from_json(answer.page)
        try:
            copy = partial(_from_msgpack, msgpack.encode(page))  # It is the quicker to read.
        except OverflowError:
            copy = partial(_from_json, answer.page)
        with self._lock:
            if not answer.lease_ns:
                self._end(line.ticket)
            elif line.ticket in self.leases:
                line.until_ns += answer.lease_ns
                line.expires_ns, line.size_bytes = answer.expires_ns, len(copy.args[0])
                line.copy = copy
                self._size_bytes += line.size_bytes
                self._make_room()
        return page

    def _make_room(self) -> None:
        # The oldest lease has the least time left, and so the fewest reads to save.
        now_ns = clock_gettime_ns(CLOCK_BOOTTIME)
        while oldest := next(iter(self.leases.values()), None):
            over = oldest.until_ns + (0 if oldest.copy else LEASE_NS) <= now_ns
            if not over and self._size_bytes <= CAPACITY_BYTES:
                break
            self._end(oldest.ticket)

    def _end(self, ticket: int) -> None:
        if line := self.leases.get(ticket):
            line.copy = None
            self._size_bytes -= line.size_bytes
            del self.leases[ticket]

    def _before_fork(self) -> None:
        # Either process could take a recall from the socket that the other needed to see.
        with self._lock:
            self._alone = False
            self.drop()

    def _in_child(self) -> None:
        # The parent alone goes on caching, so that a confirmation speaks for every copy.
        self._lock = threading.RLock()
        self.receiving.clear()
        self.detach()


_caches = WeakValueDictionary[int, Cache]()


def _each(act: Callable[[Cache], None]) -> None:
    for reference in _caches.valuerefs():  # A copy, since other threads may be connecting.
        if cache := reference():
            act(cache)


os.register_at_fork(
    before=partial(_each, Cache._before_fork), after_in_child=partial(_each, Cache._in_child)
)
