"""A tool call, judged as it leaves the model. Every door asks here, so all give one verdict.

This guards against a misled model. A program that is itself malicious needs no model to run its
own tools, and only confinement stops it.
"""

import itertools
from collections.abc import Iterator
from functools import partial

from msgspec import json

from hkos.abi import arguments, core
from hkos.abi.chat import ToolCall
from hkos.abi.errors import Denied, Invalid, OverBudget
from hkos.abi.policy import closest
from hkos.abi.records import Prompted, Refused
from hkos.router import Router
from hkos_fastpath.apis.contract import Judge
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.lifecycle import Lifecycle
from hkos_fastpath.gate.notes import Notes
from hkos_fastpath.gate.table import Table
from hkos_policies.policy import kernel_runs
from hkos_policies.schema import Config

ALIAS = "mcp__hkos__"
"""How clients rename the tools that they find at /mcp."""
MAX_NAME_CHARS = 256

Unrecorded = tuple[str, core.Payloads]


class Judging:
    def __init__(
        self, router: Router, config: Config, table: Table, notes: Notes, lifecycle: Lifecycle
    ) -> None:
        self._call, self._config = router.call, config
        self._table, self._notes, self._lifecycle = table, notes, lifecycle

    def judge(self, entered: Entered, unrecorded: Unrecorded | None = None) -> Judge:
        """For one reply. `unrecorded` is its API and prompt, if they are not yet in the log."""
        return partial(self._verdict, entered, itertools.count(1), unrecorded)

    async def _verdict(
        self,
        entered: Entered,
        numbers: Iterator[int],
        unrecorded: Unrecorded | None,
        call: ToolCall,
    ) -> str | None:
        id = f"{entered.id}.{next(numbers)}"
        try:
            await self._admit(entered, id, call, unrecorded)
        except (Denied, Invalid, OverBudget) as refusal:
            if not refusal.recorded:
                event = Refused("call", call.name[:MAX_NAME_CHARS], type(refusal).__name__)
                reason, args = [json.encode(str(refusal))], [call.arguments.encode()]
                self._notes.add(event, id, entered.author, reason=reason, args=args)
            return str(refusal)
        return None

    async def _admit(
        self, entered: Entered, id: str, call: ToolCall, unrecorded: Unrecorded | None
    ) -> None:
        name = call.name
        if name.startswith(ALIAS) and kernel_runs(self._config, name.removeprefix(ALIAS)):
            return  # It can only be run at /mcp, and is judged there.
        if len(name) > MAX_NAME_CHARS:
            raise Invalid(f"a tool's name may have {MAX_NAME_CHARS} characters")
        await self._table.check(entered.task, ("call", name))
        tool = closest(self._config.tools, name)
        # A tool that the kernel runs is charged when it runs. Its rules apply now all the same.
        ours = kernel_runs(self._config, name)
        priced = tool.effect == "irreversible" if tool else not ours
        if not (priced or (tool and tool.deny_if)):
            return
        args = arguments.canonical((call.arguments.strip() or "{}").encode())
        await self._lifecycle.adopt(entered)
        if ours or not priced:
            await self._call(core.Judge(id, entered.author.id, name, args))
            return
        if unrecorded:
            api, payloads = unrecorded
            self._notes.add(Prompted(entered.resource, api), entered.id, entered.author, **payloads)
        await self._notes.flush()  # causes first
        await self._call(core.Release(id, entered.author.id, name, args, None))
