"""The tools, resources and prompts that a task may use, and news of them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import json

from hkos.abi import syscalls
from hkos.abi.chat import Function, ToolSpec
from hkos.abi.errors import ToolFailed
from hkos.abi.policy import Policy, covers
from hkos.abi.records import Listed
from hkos.abi.syscalls import memory
from hkos.abi.tasks import UNTRUSTED, Task
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.gate import memory_tools
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.table import Table
from hkos_fastpath.notes import Notes
from hkos_policies import lending
from hkos_policies.policy import memory_tool, server_of
from hkos_policies.schema import Config

PATIENCE_S = 10
"""How long `tool_list` waits for an MCP server."""

Json = dict[str, Any]


class Tooling:
    def __init__(
        self,
        router: Router,
        config: Config,
        policy: Policy,
        table: Table,
        notes: Notes,
        lifecycle: Lifecycle,
    ) -> None:
        self._call, self._config, self._owners = router.call, config, policy.owners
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
                tool = (await self._call(calls.Describe(self._place(task, name), name))).function
            except ToolFailed as error:
                logging.warning("a tool is left out of a listing: %r", str(error))
                return []
            return [{"name": name, "description": tool.description, "inputSchema": tool.parameters}]

        async def served(server: str) -> list[Json]:
            return await self._browse(task, server, "tools", patience_s) or []

        ours = [name for name, tool in self._config.tools.items() if tool.python or tool.command]
        with self._table.while_alive(task):
            lists = await asyncio.gather(
                *(own(name) for name in ours if self._may_call(task, name)),
                *(served(server) for _, server in self.servers(task)),
            )
        built_in = [name for name in memory.TOOLS if memory_tool(self._config, name)]
        lists.append([*map(memory_tools.definition, built_in)])
        shown = [tool for tools in lists for tool in tools if self._may_call(task, tool["name"])]
        self._note(entered, "tools", shown)
        return shown

    async def browse(
        self, entered: Entered, listing: calls.Listing, patience_s: float
    ) -> dict[str, list[Json]]:
        """Resources or prompts, by server, of those that have any and that the task may use."""
        task, shelf = entered.task, "prompts" if listing == "prompts" else "resources"
        servers = [name for name in self._config.mcp if self._may_call(task, f"{name}_{shelf}")]
        with self._table.while_alive(task):
            lists = await asyncio.gather(
                *(self._browse(task, s, listing, patience_s) for s in servers)
            )
        if any(lists):  # Unlike a tool's definition, these words are pinned by nobody.
            await self._lifecycle.taint(entered, [UNTRUSTED])
        shown = {s: found for s, found in zip(servers, lists, strict=True) if found is not None}
        self._note(entered, listing, shown)
        return shown

    def servers(self, task: Task) -> list[tuple[str, str]]:
        """The MCP servers of which the task may use anything, each with the domain it runs in."""
        held = [each.resource for each in task.capabilities if each.right == "call"]
        return [
            (self._place(task, f"{server}_"), server)
            for server in self._config.mcp
            if any(covers(h, f"{server}_") or server_of(self._config, h) == server for h in held)
            and lending.lends_any(self._owners, task.domain, server)
        ]

    def _note(self, entered: Entered, what: calls.Listing, shown: object) -> None:
        servers = [server for _, server in self.servers(entered.task)]
        parts = {"listing": [json.encode(shown)], "servers": [json.encode(servers)]}
        self._notes.add(Listed(what), entered.id, entered.task, **parts)

    def _may_call(self, task: Task, tool: str) -> bool:
        rights = self._table.rights.get(task.id)
        held = bool(rights and rights.find("call", tool))
        return held and lending.may_use(self._owners, task.domain, tool)

    def _place(self, task: Task, tool: str) -> str:
        return lending.place(self._owners, task.domain, tool)

    def _browse(
        self, task: Task, server: str, listing: calls.Listing, patience_s: float
    ) -> Awaitable[list[Json] | None]:
        domain = self._place(task, f"{server}_")
        return self._call(calls.Browse(domain, server, listing, patience_s))

    async def _advanced(self, call: calls.Advanced) -> None:
        if follower := self.followers.get(call.call):
            follower(call)

    async def _changed(self, call: calls.Changed) -> None:
        for watcher in self.watchers:
            watcher(call)
