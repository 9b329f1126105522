"""The gate's side of `task.ctx`. Only this file is loaded until a task uses its context."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hkos.abi import core, syscalls
from hkos.abi.errors import KernelError
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath.background import Background
from hkos_fastpath.calls import Forget
from hkos_fastpath.gate.entered import Entered
from hkos_policies.schema import Config

if TYPE_CHECKING:
    from hkos_fastpath.gate.contexts.serving import Serving
    from hkos_fastpath.gate.gate import Gate


class Contexts:
    def __init__(self, gate: "Gate", router: Router, config: Config, background: Background):
        self._gate, self._router, self._config, self._background = gate, router, config, background
        self._trees: set[str] = set()
        """The scratch of each tree that may have a context."""
        gate.table.followers.append(self._follow)
        self._followed = False

    async def serve(self, entered: Entered, call: syscalls.Syscall[Any]) -> Any:
        self._trees.add(entered.task.scratch)
        return await self._serving.serve(entered, call)

    async def fork(self, entered: Entered, call: syscalls.Fork) -> syscalls.Started:
        started = await self._gate.lifecycle.fork(entered, call)
        if entered.task.scratch in self._trees:
            try:
                await self._serving.inherit(entered, self._gate.table.get(started.task))
            except KernelError:
                with suppress(KernelError):
                    await self._router.call(
                        core.End(started.task, "it could not share the context")
                    )
                raise
        return started

    @cached_property
    def _serving(self) -> "Serving":
        from hkos_fastpath.gate.contexts.serving import Serving

        return Serving(self._gate, self._router, self._config)

    def _follow(self, changes: Mapping[str, Task | None]) -> None:
        if not self._followed:  # These are older than this gate, which cannot know what they did.
            self._trees, self._followed = {task.scratch for task in changes.values() if task}, True
        for id, task in changes.items() if self._trees else ():
            if not task and (scratch := f"~{id}/") in self._trees:
                self._trees.remove(scratch)
                self._background.start(self._forget(scratch))

    async def _forget(self, scratch: str) -> None:
        if "_serving" in vars(self):  # Or else nothing here has touched it.
            await self._router.call(Forget([f"{scratch}*"]))
