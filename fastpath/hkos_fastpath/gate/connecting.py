"""A run's way to the hosts that its policy lists. The kernel cannot see what passes.

So a connection is on disk before it is made, and taints the task. A task that has seen
confidential content has no hosts, and loses the connections that it had.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import json

from hkos.abi.errors import KernelError
from hkos.abi.records import Connected, Disconnected, Refused
from hkos.abi.tasks import UNTRUSTED, Task
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.gate import Gate
from hkos_fastpath.gate.sessions import Session
from hkos_fastpath.proxy.proxy import Proxy
from hkos_fastpath.proxy.verdicts import listed


class Connecting:
    def __init__(self, gate: Gate, kernel_port: int) -> None:
        self._gate, self._kernel_port = gate, kernel_port
        self._proxies: dict[str, Proxy] = {}
        gate.table.followers.append(self._follow)

    def usher(self, run: Session) -> Proxy:
        task = self._gate.table.get(run.run or "")
        proxy = Proxy(lambda: _Patron(self._gate, run, task), self._kernel_port)
        _conform(self._proxies.setdefault(task.id, proxy), task)
        return self._proxies[task.id]

    def _follow(self, changes: Mapping[str, Task | None]) -> None:
        for id in changes.keys() & self._proxies.keys():
            if (task := changes[id]) is None:
                self._proxies.pop(id).close()
            else:
                _conform(self._proxies[id], task)


def _conform(proxy: Proxy, task: Task) -> None:
    proxy.review()
    (proxy.pause if task.paused else proxy.resume)()


@dataclass(slots=True)
class _Patron:
    gate: Gate
    session: Session
    task: Task
    call: str = ""

    @property
    def section(self) -> str:
        return f"[agents.{self.task.agent}]"

    def hosts(self) -> list[str]:
        self.task = self.gate.table.get(self.task.id)
        return listed(self.task)

    async def opening(self, host: str, port: int, addresses: list[str]) -> None:
        try:
            await self.gate.enter(
                self.session, self.task.id, "connect", Connected(host, port, addresses), self._open
            )
        except KernelError as error:
            error.recorded = True
            raise

    def closed(self, sent_bytes: int, received_bytes: int) -> None:
        self.gate.notes.add(Disconnected(sent_bytes, received_bytes), self.call, self.task)

    def refused(self, target: str, error: KernelError) -> None:
        if not (error.recorded or self.gate.notes.behind):
            event = Refused("connect", target, type(error).__name__)
            call = self.call or self.gate.new_id()
            self.gate.notes.add(event, call, self.task, reason=[json.encode(str(error))])

    async def _open(self, entered: Entered, event: Connected) -> None:
        self.call = entered.id
        self.gate.notes.add(event, entered.id, entered.task)
        if seen := self.gate.tracing.of(entered.task):
            seen.add_channel(event.host, entered.id)
        await self.gate.lifecycle.taint(entered, [UNTRUSTED])
        await self.gate.notes.flush()
