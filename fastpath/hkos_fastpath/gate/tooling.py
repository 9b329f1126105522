"""The calls on tools that the kernel runs."""

import asyncio
from contextlib import suppress

from msgspec import json

from hkos.abi import arguments, syscalls
from hkos.abi.chat import ToolSpec
from hkos.abi.errors import InDoubt, Invalid, ToolFailed, Unavailable
from hkos.abi.records import Invoked
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.notes import Notes
from hkos_fastpath.gate.table import Table
from hkos_policies.policy import kernel_runs
from hkos_policies.schema import Config

UNTRUSTED = "untrusted"


class Tooling:
    def __init__(
        self, router: Router, config: Config, table: Table, notes: Notes, lifecycle: Lifecycle
    ) -> None:
        self._router, self._call, self._config, self._tools = (
            router,
            router.call,
            config,
            config.tools,
        )
        self._table, self._notes, self._lifecycle = table, notes, lifecycle

    async def tool_list(self, entered: Entered, _: syscalls.ToolList) -> list[ToolSpec]:
        task = self._table.get(entered.task.id)
        names = [
            name
            for name in self._tools
            if kernel_runs(self._config, name) and self._table.rights[task.id].find("call", name)
        ]
        with self._table.while_alive(task):
            return [await self._call(calls.Describe(task.domain, name)) for name in names]

    async def tool_invoke(self, entered: Entered, call: syscalls.ToolInvoke) -> bytes:
        known = call.tool in self._tools and kernel_runs(self._config, call.tool)
        effect = self._tools[call.tool].effect if known else "irreversible"
        if effect == "irreversible" or (effect == "reversible" and call.key):
            return await self.irrev_commit(entered, call)
        task, args = entered.task, arguments.canonical(call.args)
        try:
            with self._table.while_alive(task):
                result = await self._call(
                    calls.Invoke(entered.id, task.id, task.domain, call.tool, args)
                )
        except (ToolFailed, asyncio.CancelledError) as error:
            why = json.encode(str(error) or "the caller left")
            self._notes.add(Invoked(call.tool, True), entered.id, task, args=[args], result=[why])
            if isinstance(error, ToolFailed):
                error.recorded = True
                await self._lifecycle.taint(entered, [UNTRUSTED])
            raise
        self._notes.add(Invoked(call.tool), entered.id, task, args=[args], result=[result])
        await self._lifecycle.taint(entered, [UNTRUSTED])
        return result

    async def irrev_commit(self, entered: Entered, call: syscalls.ToolInvoke) -> bytes:
        if not kernel_runs(self._config, call.tool):
            raise Invalid(f'the kernel runs no tool called "{call.tool}"; see task.tools()')
        id, task, args = entered.id, entered.task, arguments.canonical(call.args)
        await self._notes.flush()  # causes first
        try:
            result = await self._call(
                calls.Commit(id, task.id, task.domain, call.tool, args, task.agent, call.key)
            )
        except (ToolFailed, InDoubt):
            with suppress(Unavailable):
                await self._lifecycle.taint(entered, [UNTRUSTED])
            raise
        except Unavailable as error:
            if self._router.reaches("tools"):
                raise
            raise InDoubt(f"{call.tool} (effect {id}) is in doubt: {error}", id) from None
        try:
            await self._lifecycle.taint(entered, [UNTRUSTED])
        except Unavailable as error:
            raise InDoubt(f"{call.tool} ran, but its result is held back: {error}", id) from None
        return result
