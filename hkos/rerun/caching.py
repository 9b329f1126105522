"""Reads that the SDK's cache answered, and of which the log has only a count.

Which reads were cached was a matter of timing. So a rerun grants no lease and sees every read. It
gives an answer again as often as the task's next lease on that key says that it was used.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import json

from hkos.abi.syscalls.coherence import Leased, MemLease
from hkos.abi.syscalls.memory import MemGet
from hkos.rerun.player import Player
from hkos.rerun.steps import Call
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.sessions import Session


@dataclass(slots=True)
class _Line:
    page: bytes = b""
    hits: int = 0


class Caching:
    def __init__(self, player: Player, get: Callable[[Entered, MemGet], Awaitable[bytes]]) -> None:
        self._player, self._get = player, get
        self._lines: dict[tuple[Session, str, str, str | None], _Line] = {}

    async def mem_lease(self, entered: Entered, call: MemLease) -> Leased:
        line = self._lines.get(name := (entered.session, entered.task.id, call.key, call.domain))
        if line and line.page and not self._is_spent(entered, line):
            line.hits += 1
        else:
            line = self._lines[name] = _Line()
            line.page = await self._get(entered, MemGet(call.key, call.domain))
        return Leased(line.page)

    def _is_spent(self, entered: Entered, line: _Line) -> bool:
        step = self._player.coming(entered.task.id, Call("read", entered.resource, {"asked": []}))
        if step is None or step.record.task != entered.task.id:
            return False
        return bool(step.gone) or step.payloads.get("hits") == [json.encode(line.hits)]
