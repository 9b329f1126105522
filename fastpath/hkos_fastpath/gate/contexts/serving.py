"""Takes the calls on each context one at a time, and records them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from msgspec import json

from hkos.abi import syscalls
from hkos.abi.records import Listed
from hkos.abi.syscalls import context as abi
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.context import requests as op
from hkos_fastpath.context.paging.tuning import Tuning
from hkos_fastpath.gate.contexts import paging, prompting, records, snapshots
from hkos_fastpath.gate.contexts.visit import Visit, readable_by, window_of
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.remembering import _checked
from hkos_policies.schema import Config

if TYPE_CHECKING:
    from hkos_fastpath.gate.gate import Gate

_WORK: dict[str, Callable[[Visit, Any], Awaitable[Any]]] = {
    name: getattr(part, name)
    for part in (paging, snapshots)
    for name in abi.TABLE.keys() & dir(part)
}


class Serving:
    def __init__(self, gate: "Gate", router: Router, config: Config) -> None:
        self._gate, self._router, self._config = gate, router, config
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def serve(self, entered: Entered, call: syscalls.Syscall[Any]) -> Any:
        visit, lock = self._visit(entered), self._lock(entered.task)
        # A call to a model lets go of the context while the model works.
        if isinstance(call, abi.CtxInfer):
            return await prompting.ctx_infer(visit, call, lock)
        if isinstance(call, abi.CtxMap) and call.value is not None:
            _checked(call.value)  # The log holds nothing but JSON.
        name, payloads = syscalls.NAMES[type(call)], records.asked(call)
        try:
            if isinstance(call, abi.CtxCompact):
                answer = await prompting.ctx_compact(visit, call, lock)
            else:
                async with lock:
                    answer = await _WORK[name](visit, call)
            payloads |= records.answered(answer, visit.sources)
            return json.encode(answer)
        finally:
            self._gate.notes.add(Listed(name), entered.id, entered.task, **payloads)

    async def inherit(self, entered: Entered, child: Task) -> None:
        parent, visit = entered.task, self._visit(replace(entered, task=child))
        async with self._lock(parent):
            await visit.ask(op.Inherit(parent.id, window_of(parent), readable_by(child)))

    def _lock(self, task: Task) -> asyncio.Lock:
        return self._locks.setdefault(task.id, asyncio.Lock())

    def _visit(self, entered: Entered) -> Visit:
        agent = self._config.agents.get(entered.task.agent)
        return Visit(self._gate, self._router, Tuning.of(agent) if agent else Tuning(), entered)
