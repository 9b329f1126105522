"""The tool service."""

import socket

from hkos.abi import core
from hkos.abi.chat import Function, ToolSpec
from hkos.abi.errors import ToolFailed
from hkos.abi.tools import Failed
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.calls import Commit, Describe, Invoke
from hkos_fastpath.line import Line
from hkos_fastpath.settings import Settings
from hkos_fastpath.tools.effects import Effects
from hkos_fastpath.tools.sandboxes import Sandboxes


class Tools:
    def __init__(self, router: Router, settings: Settings, background: Background) -> None:
        self._router, self._tools = router, settings.config.tools
        self._sandboxes = Sandboxes(Line(socket.socket(fileno=settings.descriptors["spawner"])))
        self._effects = Effects(router, self._sandboxes, background)
        self._specs: dict[Describe, ToolSpec] = {}
        router.serve(
            {Describe: self.describe, Invoke: self.invoke, Commit: self.commit}, to=["gate"]
        )

    async def describe(self, call: Describe) -> ToolSpec:
        """What the configuration leaves unsaid comes from the function itself."""
        if call not in self._specs:
            tool = self._tools[call.tool]
            description, parameters = tool.description, tool.parameters
            if tool.python and not (description and parameters):
                async with self._sandboxes.open(call.domain, call.tool) as waiting:
                    description = description or waiting.ready.description
                    parameters = parameters or waiting.ready.parameters
            function = Function(call.tool, description, parameters or {"type": "object"})
            self._specs[call] = ToolSpec(function)
        return self._specs[call]

    async def invoke(self, call: Invoke) -> bytes:
        tool = self._tools[call.tool]
        if tool.deny_if:
            await self._router.call(core.Judge(call.call, call.task, call.tool, call.args))
        async with self._sandboxes.open(call.domain, call.tool) as waiting:
            result = await waiting.run(call.args, tool.timeout_s)
        if isinstance(result, Failed):
            raise ToolFailed(f"{call.tool} failed: {result.reason[:2000]}")
        return result.json

    async def commit(self, call: Commit) -> bytes:
        return await self._effects.commit(call, self._tools[call.tool].timeout_s)
