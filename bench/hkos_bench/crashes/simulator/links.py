"""ZeroMQ sockets as `hkos.link.Link` uses them, with the faults that real ones have.

A connection keeps its own messages in order, but delays them, so that those of two connections
overtake each other. When it breaks, the last messages sent each way may be lost.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import zmq

from hkos_bench.crashes.simulator.clock import MS, US, Clock


class Inbox:
    """What a socket and its monitor have in common."""

    def __init__(self) -> None:
        self._frames: deque[bytes] = deque()
        self.on_readable: Callable[[], object] = lambda: None

    def put(self, *frames: bytes) -> None:
        self._frames.extend(frames)
        self.on_readable()

    def get(self, _: int) -> int:
        return zmq.POLLIN if self._frames else 0

    def recv(self) -> bytes:
        return self._frames.popleft()

    def fileno(self) -> "Inbox":
        return self


@dataclass
class Connection:
    broken: bool = False
    losing: bool = False
    """Once one message is lost, so are all that follow it."""


class Socket(Inbox):
    def __init__(self, links: "Links") -> None:
        super().__init__()
        assert links.clock.running
        self.owner, self._links, self._monitor = links.clock.running, links, Inbox()
        self.heartbeat_ivl = self._last_ns = 0
        self.line: tuple[Socket, Connection] | None = None
        """As far as this end knows."""

    def set(self, option: int, value: int) -> None:
        """The options that `Link` sets are the behaviour that is written here."""

    def get_monitor_socket(self, events: int) -> Inbox:
        return self._monitor

    def bind(self, address: str) -> None:
        self._links.join(address, self)

    connect = bind

    def send(self, message: bytes, flags: int) -> None:
        if self.line is None:
            raise zmq.Again
        peer, connection = self.line
        if self.owner.alive and not connection.broken:
            peer.in_order(partial(peer._arrive, message, connection))

    def in_order(self, happen: Callable[[], None]) -> None:
        clock = self._links.clock
        self._last_ns = max(self._last_ns, clock.now_ns + clock.lag_ns(200 * US))
        clock.at(self._last_ns, happen)

    def notice(self, line: "tuple[Socket, Connection] | None") -> None:
        self.line = line
        event = zmq.EVENT_HANDSHAKE_SUCCEEDED if line else zmq.EVENT_DISCONNECTED
        self._monitor.put(event.to_bytes(2, "little"), b"")

    def _arrive(self, message: bytes, connection: Connection) -> None:
        connection.losing |= connection.broken and self._links.clock.random.random() < 0.5
        if connection.losing:
            self._links.counts["messages_lost"] += 1
        else:
            self.put(message)


class Links:
    def __init__(self, clock: Clock, counts: Counter[str]) -> None:
        self.clock, self.counts = clock, counts
        self._ends: dict[str, list[Socket]] = {}
        self._connections: dict[str, Connection] = {}

    def socket(self, kind: int) -> Socket:
        return Socket(self)

    def join(self, address: str, socket: Socket) -> None:
        def leave() -> None:
            self._break(address)
            self._ends[address].remove(socket)

        self._ends.setdefault(address, []).append(socket)
        socket.owner.on_death.append(leave)
        self._connect_soon(address)

    def miss_a_heartbeat(self) -> None:
        """Break a connection between two processes that both live on."""
        beating = [a for a in self._connections if any(s.heartbeat_ivl for s in self._ends[a])]
        if beating:
            self.counts["links_broken"] += 1
            self._break(address := self.clock.random.choice(beating))
            self._connect_soon(address)

    def _break(self, address: str) -> None:
        if connection := self._connections.pop(address, None):
            connection.broken = True
            for end in self._ends[address]:
                end.in_order(partial(end.notice, None))

    def _connect_soon(self, address: str) -> None:
        self.clock.after(self.clock.lag_ns(2 * MS), partial(self._connect, address))

    def _connect(self, address: str) -> None:
        ends = self._ends[address]
        if len(ends) == 2 and address not in self._connections:
            connection = self._connections[address] = Connection()
            for end, peer in (ends, ends[::-1]):
                end.in_order(partial(end.notice, (peer, connection)))
