"""The calls on tools that the kernel runs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from hkos.abi import arguments, core, syscalls
from hkos.abi.errors import ApprovalPending, Denied, InDoubt, Invalid, ToolFailed, Unavailable
from hkos.abi.policy import Policy, closest
from hkos.abi.records import Invoked, Refused
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_fastpath import calls
from hkos_fastpath.gate import memory_tools
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.holding import Holding
from hkos_fastpath.gate.joining import Joining
from hkos_fastpath.gate.judging import Judging, has_rules
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.recalling import Recalling
from hkos_fastpath.gate.table import Table
from hkos_fastpath.gate.tracing import Tracing
from hkos_fastpath.notes import Notes
from hkos_fastpath.provenance.sources import labels_of_result
from hkos_fastpath.tools.mcp import names
from hkos_policies import lending
from hkos_policies.policy import kernel_runs, memory_tool, server_of
from hkos_policies.schema import Config, Tool

LEFT = "the caller left"


class Visit(NamedTuple):
    """How a call came by a door that has no tasks or idempotency keys of its own."""

    task_name: str
    pooled: bool
    """It could have come from any open task of its key."""
    listening: Callable[[], bool]


@dataclass(slots=True)
class Calling:
    router: Router
    config: Config
    table: Table
    notes: Notes
    lifecycle: Lifecycle
    tracing: Tracing
    holding: Holding
    joining: Joining
    judging: Judging
    policy: Policy
    recalling: Recalling

    async def tool_invoke(self, entered: Entered, call: syscalls.ToolInvoke) -> bytes:
        return (await self.invoke(entered, call))[0]

    async def irrev_commit(self, entered: Entered, call: syscalls.IrrevCommit) -> bytes:
        return (await self.invoke(entered, call))[0]

    async def appeal(self, entered: Entered, call: syscalls.Appeal) -> str:
        args = arguments.canonical(call.args)
        case, _ = self.tracing.case(entered.task, call.tool, args)
        evidence = case.evidence | {"appeal": [json.encode(call.reason)]}
        case = replace(case, appealed=True, evidence=evidence)
        try:
            await self.judging.release(entered, entered.id, call.tool, args, case, wait_s=0)
        except ApprovalPending as held:
            if not held.recorded:  # Another task's appeal stands already.
                event = Refused("call", call.tool, type(held).__name__)
                reason = json.encode(str(held))
                self.notes.add(event, entered.id, entered.task, reason=[reason], args=[args])
            return held.id
        raise AssertionError("an appeal is always held or refused")

    async def invoke(
        self, entered: Entered, call: syscalls.ToolInvoke, visit: Visit | None = None
    ) -> tuple[bytes, bool]:
        """The result, and whether it is that of an earlier call."""
        task, args = entered.task, arguments.canonical(call.args)
        if not kernel_runs(self.config, call.tool):
            raise Invalid(f'the kernel runs no tool called "{call.tool}"; see task.tools()')
        pooled = bool(visit and visit.pooled)
        if memory_tool(self.config, call.tool):
            # What is stored takes the labels of every conversation that it may have come from.
            _, labels = self.tracing.case(task, call.tool, b"{}", pooled=pooled)
            await self.lifecycle.taint(entered, labels)
            return await memory_tools.invoke(self.recalling, entered, call.tool, args), False
        if not lending.may_use(self.policy.owners, task.domain, call.tool):
            raise Denied(f"{call.tool} is another domain's, and is not shared with you")
        owner = lending.place(self.policy.owners, task.domain, call.tool)
        effect = await self._effect(task, owner, call.tool)
        keyed = effect == "reversible" and call.key is not None
        is_effect = effect == "irreversible" or keyed or isinstance(call, syscalls.IrrevCommit)
        rule, case = self._rule(call.tool), None
        if is_effect or owner != task.domain or (rule and has_rules(rule)):
            case, labels = self.tracing.case(task, call.tool, args, pooled=pooled)
            await self.lifecycle.taint(entered, labels)
        if seen := self.tracing.of(task):  # so that a tool which echoes them vouches for nothing
            seen.add_call(args, entered.id)
        run = calls.Invoke(entered.id, task.id, owner, call.tool, args)
        if not (is_effect and case):
            if case:
                free = replace(case, free=True)
                await self.judging.release(entered, entered.id, call.tool, args, free, call.wait)
            return await self._run(entered, run), False
        if call.key or not visit:
            return await self._commit(entered, run, case, call.wait, call.key)
        commit = partial(self._commit, entered, run, replace(case, joins=True), call.wait)
        return await self.joining.once(
            task, visit.task_name, call.tool, args, commit, visit.listening
        )

    async def _run(self, entered: Entered, run: calls.Invoke) -> bytes:
        try:
            with self.table.while_alive(entered.task):
                result = await self.router.call(run)
        except (ToolFailed, asyncio.CancelledError) as error:
            why = json.encode(str(error) or LEFT)
            self._note(entered, run, why, failed=True)
            if isinstance(error, ToolFailed):
                error.recorded = True
                await self._see(entered, run.tool, why, failed=True)
            raise
        self._note(entered, run, result, failed=False)
        await self._see(entered, run.tool, result)
        return result

    def _note(self, entered: Entered, run: calls.Invoke, result: bytes, *, failed: bool) -> None:
        event = Invoked(run.tool, failed, entered.took_ms)
        self.notes.add(event, run.call, entered.task, args=[run.args], result=[result])

    async def _commit(
        self,
        entered: Entered,
        run: calls.Invoke,
        case: core.Case,
        wait_s: float | None,
        key: str | None,
    ) -> tuple[bytes, bool]:
        await self.notes.flush()  # causes first
        ask = partial(self.router.call, calls.Commit(run, entered.task.agent, key, case))
        try:
            result, repeated = await self.holding.patiently(
                entered.task, run.call, run.tool, ask, wait_s
            )
        except (ToolFailed, InDoubt) as error:
            with suppress(Unavailable):
                await self._see(entered, run.tool, json.encode(str(error)), failed=True)
            raise
        except Unavailable as error:
            if self.router.reaches("tools"):
                raise
            raise InDoubt(
                f"{run.tool} (effect {run.call}) is in doubt: {error}", run.call
            ) from None
        try:
            await self._see(entered, run.tool, result)
        except Unavailable as error:
            raise InDoubt(
                f"{run.tool} ran, but its result is held back: {error}", run.call
            ) from None
        return result, repeated

    async def _see(
        self, entered: Entered, tool: str, result: bytes, *, failed: bool = False
    ) -> None:
        if seen := self.tracing.of(entered.task):
            seen.add_result(tool, result, entered.id, failed=failed)
        await self.lifecycle.taint(entered, labels_of_result(self._rule(tool), result, failed))

    def _rule(self, tool: str) -> Tool | None:
        """A pattern is written for a server's tools, and says nothing of resources or prompts."""
        exact = names.read_by(self.config, tool)
        return self.config.tools.get(tool) if exact else closest(self.config.tools, tool)

    async def _effect(self, task: Task, owner: str, tool: str) -> str:
        if names.read_by(self.config, tool):
            return "read"
        if rule := self._rule(tool):
            return rule.effect
        if (server := server_of(self.config, tool)) and self.config.mcp[server].trust_annotations:
            with self.table.while_alive(task):
                if await self.router.call(calls.SaysReadOnly(owner, tool)):
                    return "read"
        return "irreversible"
