"""The calls on tools that the kernel runs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import json

from hkos.abi import arguments, syscalls
from hkos.abi.chat import Function, ToolSpec
from hkos.abi.errors import InDoubt, Invalid, ToolFailed, Unavailable
from hkos.abi.policy import closest, covers
from hkos.abi.records import Invoked
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.notes import Notes
from hkos_fastpath.gate.table import Table
from hkos_fastpath.tools.mcp import names
from hkos_policies.policy import kernel_runs, server_of
from hkos_policies.schema import Config

UNTRUSTED = "untrusted"
PATIENCE_S = 10
"""How long `tool_list` waits for an MCP server."""

Json = dict[str, Any]


class Tooling:
    def __init__(
        self, router: Router, config: Config, table: Table, notes: Notes, lifecycle: Lifecycle
    ) -> None:
        self._router, self._call, self._config = router, router.call, config
        self._table, self._notes, self._lifecycle = table, notes, lifecycle
        self.followers: dict[str, Callable[[calls.Advanced], None]] = {}
        """Who wants to hear of a call's progress, by its id."""
        self.watchers: set[Callable[[calls.Changed], None]] = set()
        router.serve({calls.Advanced: self._advanced, calls.Changed: self._changed}, to=["tools"])

    async def tool_list(self, entered: Entered, _: syscalls.ToolList) -> list[ToolSpec]:
        return [
            ToolSpec(Function(tool["name"], tool.get("description", ""), tool["inputSchema"]))
            for tool in await self.definitions(entered, PATIENCE_S)
        ]

    async def definitions(self, entered: Entered, patience_s: float) -> list[Json]:
        """The tools that the task may call, in MCP's form, less any that cannot start."""
        task = self._table.get(entered.task.id)

        async def own(name: str) -> list[Json]:
            try:
                tool = (await self._call(calls.Describe(task.domain, name))).function
            except ToolFailed as error:
                logging.warning("a tool is left out of a listing: %r", str(error))
                return []
            return [{"name": name, "description": tool.description, "inputSchema": tool.parameters}]

        async def served(server: str) -> list[Json]:
            return await self._call(calls.Browse(task.domain, server, "tools", patience_s)) or []

        ours = [name for name, tool in self._config.tools.items() if tool.python or tool.command]
        with self._table.while_alive(task):
            lists = await asyncio.gather(
                *(own(name) for name in ours if self._may_call(task, name)),
                *map(served, self.servers(task)),
            )
        return [tool for tools in lists for tool in tools if self._may_call(task, tool["name"])]

    async def browse(
        self, entered: Entered, listing: calls.Listing, patience_s: float
    ) -> dict[str, list[Json]]:
        """Resources or prompts, by server, of those that have any and that the task may use."""
        task, shelf = entered.task, "prompts" if listing == "prompts" else "resources"
        servers = [name for name in self._config.mcp if self._may_call(task, f"{name}_{shelf}")]
        with self._table.while_alive(task):
            lists = await asyncio.gather(
                *(self._call(calls.Browse(task.domain, s, listing, patience_s)) for s in servers)
            )
        if any(lists):  # Unlike a tool's definition, these words are pinned by nobody.
            await self._lifecycle.taint(entered, [UNTRUSTED])
        return {s: found for s, found in zip(servers, lists, strict=True) if found is not None}

    def servers(self, task: Task) -> list[str]:
        """The MCP servers of which the task may use anything."""
        held = [each.resource for each in task.capabilities if each.right == "call"]
        return [
            server
            for server in self._config.mcp
            if any(covers(h, f"{server}_") or server_of(self._config, h) == server for h in held)
        ]

    async def tool_invoke(self, entered: Entered, call: syscalls.ToolInvoke) -> bytes:
        effect = await self._effect(entered.task, call.tool)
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

    async def _effect(self, task: Task, tool: str) -> str:
        if names.read_by(self._config, tool):
            return "read"
        if kernel_runs(self._config, tool) and (rule := closest(self._config.tools, tool)):
            return rule.effect
        if (server := server_of(self._config, tool)) and self._config.mcp[server].trust_annotations:
            with self._table.while_alive(task):
                if await self._call(calls.SaysReadOnly(task.domain, tool)):
                    return "read"
        return "irreversible"

    def _may_call(self, task: Task, tool: str) -> bool:
        rights = self._table.rights.get(task.id)
        return bool(rights and rights.find("call", tool))

    async def _advanced(self, call: calls.Advanced) -> None:
        if follower := self.followers.get(call.call):
            follower(call)

    async def _changed(self, call: calls.Changed) -> None:
        for watcher in self.watchers:
            watcher(call)
