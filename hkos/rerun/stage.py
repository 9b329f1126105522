"""A gate whose work is answered from a tape, and the little that it needs in place of a core."""

import socket
from functools import partial
from typing import Any

from msgspec import json
from msgspec.structs import replace

from hkos.abi import core, syscalls
from hkos.abi.errors import Invalid, KernelError
from hkos.abi.policy import Policy, Right
from hkos.abi.syscalls import context
from hkos.abi.tasks import Capability, Task
from hkos.placement import MODES
from hkos.rerun import contexts, models, parts
from hkos.rerun.caching import Caching
from hkos.rerun.player import Player
from hkos.rerun.recalling import Recalling
from hkos.rerun.steps import Call
from hkos.rerun.tape import Tape
from hkos.router import Router
from hkos_fastpath.apis import APIS
from hkos_fastpath.background import Background
from hkos_fastpath.gate.connecting import Connecting
from hkos_fastpath.gate.entered import Emit, Entered, ignore
from hkos_fastpath.gate.gate import Gate, R, Work
from hkos_fastpath.gate.http.door import HttpDoor
from hkos_fastpath.gate.runs import Runs
from hkos_fastpath.gate.sessions import Session
from hkos_fastpath.gate.socket_door import SocketDoor
from hkos_policies.schema import Agent, Config, Mcp, Model

KEY = "rerun"

_RIGHTS: tuple[Right, ...] = ("call", "infer", "read", "write")
"""The tape has the refusals, so a task may ask for anything, but never reach a host."""


class Stage(Gate):
    def __init__(self, player: Player) -> None:
        self._player, self._root = player, player.tape.tasks[player.tape.roots[0]]
        self._router = Router(MODES["macro"], "kernel")
        self._config, self._background = _configuration(player.tape), Background()
        super().__init__(self._router, self._config, Policy(), self._background)
        verdicts = models.Verdicts(player)
        self.inferring = models.Inferring(player, verdicts)
        self.relaying = models.Relaying(player, verdicts)
        self.calling, self.tooling = parts.Calling(player), parts.Tooling(player)
        self.notes = self.understudies.notes = parts.Notes(player)
        for part in (self.tooling, self.calling, parts.Remembering(player), Recalling(player)):
            self._work |= {name: getattr(part, name) for name in syscalls.TABLE.keys() & dir(part)}
        self._work["mem_lease"] = Caching(player, self._work["mem_get"]).mem_lease
        self._work["llm_infer"] = partial(self.understudies.serve, self.inferring.llm_infer)
        self._work |= dict.fromkeys(context.TABLE, self._on_context)
        self._router.serve({core.Identify: self._identify, core.End: self._end})

    async def open(self, launchers: socket.socket) -> None:
        await self._admit(self._root.id, None)
        self.attachment.ready.set()
        sdk, http = SocketDoor(self).usher, HttpDoor(self, self._config, self._background).usher
        proxy = Connecting(self, 0).usher
        self._runs = Runs(self, {"http": http, "sdk": sdk, "line": sdk, "proxy": proxy})
        self._runs.open(launchers)

    async def kill(self) -> None:
        """It is frozen first, or it would see its connections break, and say so."""
        paused = replace(self.table.get(id := self._root.id), paused=True)
        await self._router.call(core.Push({id: paused}))
        await self._end(core.End(id, ""))

    async def enter(
        self,
        session: Session,
        task_id: str,
        name: str,
        call: Any,
        work: Work[R],
        emit: Emit = ignore,
        guest: str = "",
    ) -> R:
        taped: Work[Any] = work
        if name == "fork" and work != self.lifecycle.join:
            taped = self._fork
        elif name == "llm_infer":
            taped = partial(self._infer, work)
        answer: R = await super().enter(session, task_id, name, call, taped, emit, guest)
        return answer

    def _resource(self, task: Task, right: str | None, call: Any) -> str:
        try:
            return super()._resource(task, right, call)
        except Invalid:
            return "(malformed)"  # Only the tape may refuse it, or it would pass unseen.

    async def _infer(self, work: Work[R], entered: Entered, call: Any) -> R:
        try:
            return await work(entered, call)
        except KernelError as error:
            if not error.recorded:  # A door has refused it, before it came to the tape.
                came = Call.of(
                    "infer", entered.resource, prompt=[], refused=[json.encode(str(error))]
                )
                await self._player.whole(entered.task.id, came)
            raise

    async def _on_context(self, entered: Entered, call: syscalls.Syscall[Any]) -> Any:
        if isinstance(call, context.CtxInfer):
            return await self._infer(self._work["llm_infer"], entered, contexts.plainly(call))
        return contexts.answer_of(await self._player.whole(entered.task.id, contexts.call_of(call)))

    async def _fork(self, entered: Entered, call: syscalls.CtxAlloc) -> syscalls.Started:
        # A program that had a key started its task itself, and gets that one again.
        came, connects = (
            Call.of("fork", goal=[json.encode(call.goal)]),
            type(call) is syscalls.CtxAlloc,
        )
        step = await self._player.whole(entered.task.id, came, aside=connects)
        if (id := step.record.task) != self._root.id:
            await self._admit(id, entered.task)
            self.sessions.hold(entered.session, id)
        return syscalls.Started(id, step.record.agent, step.record.domain)

    async def _admit(self, id: str, parent: Task | None) -> None:
        """Under the id that it had, which its program may use."""
        was, rights = self._player.tape.tasks[id], [Capability("", each, "*") for each in _RIGHTS]
        ancestors = [*parent.ancestors, parent.id] if parent else []
        task = Task(id, was.agent, was.domain, KEY, 0, 0, rights, {}, ancestors)
        await self._router.call(core.Push({id: task}))

    async def _identify(self, _: core.Identify) -> tuple[str, str]:
        return KEY, self._root.agent

    async def _end(self, call: core.End) -> bool:
        ended = [t.id for t in self.table.tasks.values() if call.task in (t.id, *t.ancestors)]
        return await self._router.call(core.Push(dict.fromkeys(ended)))


def _configuration(tape: Tape) -> Config:
    """What the doors need to know of one, as far as the records show it."""
    # A door relays if the model has an address and speaks the caller's API. It is never called.
    translated = replace(Model(url="tape"), api="")
    served, asked_first, hosted = {"default": translated}, dict[str, str](), set[str]()
    for step in tape.steps:
        if step.call.kind == "infer" and (name := step.call.name):
            model = served.get(name, translated)
            api = json.decode(step.call.parts.get("api", [b'""'])[0]).partition("/")[0]
            served[name] = replace(model, api=api) if api in APIS else model
            if before := asked_first.get(step.record.call):
                served[before] = replace(served[before], fallback=name)
            asked_first[step.record.call] = name
            hosted.update(models.provider_tools(step))
    listings = (step for step in tape.asides if "servers" in step.payloads)
    servers = {name: Mcp() for step in listings for name in json.decode(step.payload("servers"))}
    agents = {task.agent: Agent(provider_tools=sorted(hosted)) for task in tape.tasks.values()}
    return Config(models=served, agents=agents, mcp=servers)
