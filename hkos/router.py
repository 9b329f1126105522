"""Delivers a call to its service: directly within a process, and over a link between two."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from hkos.abi.core import Call
from hkos.link import Handler, Link
from hkos.placement import CORE, Mode

R = TypeVar("R")


class Router:
    def __init__(self, mode: Mode, process: str) -> None:
        self.mode, self.process, self.services = mode, process, mode.processes[process]
        self.watchers: list[Callable[[], None]] = []
        """Called whenever another process comes or goes."""
        self._handlers: dict[type[Any], Handler] = {}
        peers = (peer for peer in mode.processes if peer != process)
        self._peers = {peer: Link(peer, self.call, self._changed) for peer in peers}
        self._links = {s: link for p, link in self._peers.items() for s in mode.processes[p]}

    def serve(self, handlers: Mapping[type[Any], Handler], *, to: Iterable[str] = ()) -> None:
        """Answer these calls for the services in `to`. No other process can make them."""
        self._handlers.update(handlers)
        for service in to:
            if link := self._links.get(service):
                link.allowed.update({kind.__name__: kind for kind in handlers})

    def open(self) -> None:
        """Start the links. Their addresses are relative to the run folder.

        The less trusted end listens. So the fast path never needs to connect to anything, and the
        core listens to nobody but itself and the operator.
        """
        order = list(self.mode.processes)
        for peer, link in self._peers.items():
            caller, listener = sorted((self.process, peer), key=order.index)
            folder = "." if self.mode.processes[listener][0] in CORE else "links"
            address = f"ipc://{folder}/{caller}-{listener}.zmq"
            if folder == "links" and self.mode.processes[peer][0] in CORE:
                # A core that hangs is as much away as one that died.
                link.socket.heartbeat_ivl, link.socket.heartbeat_timeout = 1000, 5000
            (link.socket.bind if listener == self.process else link.socket.connect)(address)
        self._changed()

    def call(self, call: Call[R]) -> Awaitable[R]:
        """Await the result at once: calls to one service then arrive in the order made."""
        link = self._links.get(call.service)
        return link.call(call) if link else self._handlers[type(call)](call)

    async def after_core(self, handler: Handler, call: Call[Any]) -> Any:
        """Serve `call` once the core's other processes have acted on all that this one told them.

        A link keeps its order, so any answer shows that. They refuse `call`, which will do.
        """
        links = filter(None, map(self._links.get, CORE))
        await asyncio.gather(*(link.call(call) for link in links), return_exceptions=True)
        return await handler(call)

    def reaches(self, *services: str) -> bool:
        return all(self._links[service].up for service in services if service in self._links)

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()
