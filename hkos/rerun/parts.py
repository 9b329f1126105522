"""The gate's calls on tools, memory and tasks, answered from the tape."""

from typing import cast

from msgspec import json

from hkos.abi import records as ev
from hkos.abi import syscalls
from hkos.abi.errors import ApprovalPending
from hkos.abi.tasks import Task
from hkos.rerun.player import Player
from hkos.rerun.steps import Call
from hkos_fastpath import notes
from hkos_fastpath.calls import Listing
from hkos_fastpath.gate import calling, remembering, tooling
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.tooling import Json


class Calling(calling.Calling):
    def __init__(self, player: Player) -> None:
        self._player = player

    async def invoke(
        self, entered: Entered, call: syscalls.ToolInvoke, visit: calling.Visit | None = None
    ) -> tuple[bytes, bool]:
        came = Call.of("call", call.tool, args=[call.args], appeal=[])
        step = await self._player.whole(entered.task.id, came)
        return step.payload("result"), isinstance(step.record.event, ev.Repeated)

    async def appeal(self, entered: Entered, call: syscalls.Appeal) -> str:
        came = Call.of("call", call.tool, args=[call.args], appeal=[json.encode(call.reason)])
        try:
            return (await self._player.whole(entered.task.id, came)).record.call
        except ApprovalPending as held:
            return held.id


class Tooling(tooling.Tooling):
    def __init__(self, player: Player) -> None:
        self._player, self.followers, self.watchers = player, {}, set()

    async def definitions(self, entered: Entered, patience_s: float) -> list[Json]:
        return json.decode(await self._listing(entered, "tools"), type=list[Json])

    async def browse(
        self, entered: Entered, listing: Listing, patience_s: float
    ) -> dict[str, list[Json]]:
        return json.decode(await self._listing(entered, listing), type=dict[str, list[Json]])

    def servers(self, task: Task) -> list[tuple[str, str]]:
        return []  # None has any news.

    async def _listing(self, entered: Entered, what: Listing) -> bytes:
        step = await self._player.whole(entered.task.id, Call("list", what), aside=True)
        return step.payload("listing")


class Remembering(remembering.Remembering):
    def __init__(self, player: Player) -> None:
        self._play = player.whole

    async def mem_read(self, entered: Entered, _: syscalls.MemRead) -> syscalls.Stored:
        step = await self._play(entered.task.id, Call("read", entered.resource, {"asked": []}))
        if not (version := cast(ev.Read, step.record.event).version):
            return syscalls.Stored(None, 0, [])
        return syscalls.Stored(step.payload("value"), version, list(step.record.labels))

    async def mem_write(self, entered: Entered, call: syscalls.MemWrite) -> int:
        came = Call.of("write", entered.resource, value=[call.value])
        return cast(ev.Wrote, (await self._play(entered.task.id, came)).record.event).version

    async def checkpoint(self, entered: Entered, call: syscalls.Checkpoint) -> str:
        came = Call.of("checkpoint", state=[call.state])
        return (await self._play(entered.task.id, came)).record.call

    async def restore(self, entered: Entered, call: syscalls.Restore) -> bytes | None:
        came = Call("restore", call.checkpoint or "")
        return (await self._play(entered.task.id, came)).payload("state")


class Notes(notes.Notes):
    """Nothing is recorded. The proxy refuses every host, and this is where it says so."""

    def __init__(self, player: Player) -> None:
        self._player, self._pending_bytes = player, 0

    def add(
        self, event: ev.HotEvent, call: str, task: Task | None, **payloads: list[bytes]
    ) -> None:
        if isinstance(event, ev.Refused) and event.action == "connect":
            self._player.turned_away(Call("connect", event.target))

    async def flush(self) -> None:
        pass
