"""Which step answers a call, when, and where the program diverged.

The log does not always say which calls were concurrent. So a call may match any step that is still
to come, but is answered only after all the steps that were answered before it. A program that had
these calls under way together makes the others meanwhile, and gets its answers in the old order.
One that has left a step out, or put it off, waits, and that is how it is found out.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple, NoReturn

from msgspec.structs import replace

from hkos.abi.errors import Unavailable
from hkos.rerun.steps import Call, Step
from hkos.rerun.tape import Tape

PATIENCE_S = 3
"""How long a step may be waited for, beyond the time that it took, of which a minute counts."""
MAX_TOOK_S = 60
SETTLE_S = 0.25
"""How long calls that were made together get to arrive."""
APART_S = 0.02
"""Between answers that had to wait, so that they also reach the program in their order."""
MAX_ASKED_AGAIN = 100


class Divergence(NamedTuple):
    kind: Literal["differs", "early", "stopped", "longer", "erased"]
    recorded: Step | None
    came: Call | None
    later: Step | None = None
    """The step that a call which came `early` is."""


class Player:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.halted = tape, asyncio.Event()
        self._unclaimed = dict.fromkeys(tape.steps)
        self._unanswered = dict.fromkeys(sorted(tape.steps, key=lambda step: step.ended_ns))
        self._asides = dict.fromkeys(tape.asides)
        self._held = Counter[Step]()
        self._news = asyncio.Event()
        self._stray: Divergence | None = None
        self.answered = 0

    def divergence(self) -> Divergence | None:
        """Once the program is gone."""
        due, stray = next(iter(self._unclaimed), None), self._stray
        if stray is None:
            return Divergence("stopped", due, None) if due else None
        if stray.recorded:
            return stray
        return Divergence("differs" if due else "longer", due, stray.came)

    async def play(self, task: str, call: Call, *, aside: bool = False) -> Step:
        """The step that answers `call`. At a divergence, it never returns."""
        step = self._aside(call) if aside else None
        step = step or await self._in_turn(task, self.tape.made_by(task, call))
        if step.gone:
            await self._halt(Divergence("erased", step, call))
        return step

    async def whole(self, task: str, call: Call, *, aside: bool = False) -> Step:
        """As `play`, for an answer that does not come in parts. Raises its refusal."""
        await self.finish(step := await self.play(task, call, aside=aside))
        return step

    async def finish(self, step: Step) -> None:
        """Fail as the step did, if it did."""
        if step.refusal:
            raise replace(step.refusal, recorded=True).error()
        if step.cut:
            await asyncio.sleep(_patience_s(step))  # The caller is likely to leave again.
            raise Unavailable("the log has no end of this call", recorded=True)

    def coming(self, task: str, call: Call) -> Step | None:
        """The step that `play` would take."""
        return self._match(task, self.tape.made_by(task, call), self._unclaimed)

    def turned_away(self, call: Call) -> None:
        """For a connection, which is refused whether or not the task had made it."""
        if not self._aside(call):
            self._diverge(Divergence("differs", None, call))

    def _aside(self, call: Call) -> Step | None:
        """The next one like it, or the last again."""
        alike = [step for step in self.tape.asides if step.call.matches(call)]
        for step in alike:
            if step in self._asides:
                del self._asides[step]
                return step
        return alike[-1] if alike else None

    async def _in_turn(self, task: str, call: Call) -> Step:
        step = self._match(task, call, self._unclaimed)
        exact = (each for each in self._unclaimed if "prompt" in each.call.parts)
        if (
            step
            and call.kind == "infer"
            and "prompt" not in step.call.parts
            and self._match(task, call, exact)
        ):
            # The log has no prompt that the kernel refused, so any model call fits this step.
            # One that has a step of its own gives way to one that has none.
            await asyncio.sleep(SETTLE_S)
            step = self._match(task, call, self._unclaimed)
        # Asking again for a call that is held leaves no record.
        if (not step or self._owed(step)) and (held := self._match(task, call, +self._held)):
            self._held[held] -= 1
            return held
        if step is None:
            await self._halt(Divergence("differs", None, call))
        del self._unclaimed[step]
        try:
            await self._wait_for_those_before(step, call)
        finally:
            del self._unanswered[step]
            self._news.set()
            self._news.clear()
        for hold in [each for each in self._held if each.call.matches(call)]:
            del self._held[hold]
        if step.held:
            self._held[step] = MAX_ASKED_AGAIN
        self.answered += not step.gone
        return step

    def _match(self, task: str, call: Call, steps: Iterable[Step]) -> Step | None:
        """Children with one goal may have changed places, so another's step will do."""
        others = None
        for step in steps:
            if step.call.matches(call):
                if step.record.task == task or task in self.tape.roots:
                    return step
                others = others or step
        return others

    async def _wait_for_those_before(self, step: Step, call: Call) -> None:
        waited = False
        with suppress(TimeoutError):
            while (first := next(iter(self._unanswered))) is not step:
                waited = True
                await asyncio.wait_for(self._news.wait(), _patience_s(first))
        if self._stray or (owed := self._owed(step)):
            await self._halt(self._stray or Divergence("early", owed, call, step))
        if waited:
            await asyncio.sleep(APART_S)

    def _owed(self, step: Step) -> Step | None:
        """One that was over before `step` entered, and has not come."""
        for each in self._unclaimed:
            if each.number >= step.number:
                break
            if each.ended_ns < step.entered_ns:
                return each
        return None

    def _diverge(self, found: Divergence) -> None:
        self._stray = self._stray or found
        asyncio.get_running_loop().call_later(SETTLE_S, self.halted.set)

    async def _halt(self, found: Divergence) -> NoReturn:
        self._diverge(found)
        while True:
            await asyncio.Event().wait()


def _patience_s(step: Step) -> float:
    return PATIENCE_S + min(step.took_s, MAX_TOOK_S)
