"""Serves admission. It checks every capability again, whatever the fast path did."""

import hmac
import time
from typing import NoReturn

from msgspec import msgpack
from msgspec.structs import replace

from hkos.abi import arguments, core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal, Unavailable
from hkos.abi.tasks import Task
from hkos.router import Router
from hkos_tcb.admission import Admission, Decision, Effect
from hkos_tcb.holds import Hold
from hkos_tcb.journal import Journal


class Service:
    def __init__(self, router: Router, journal: Journal, state: Admission, key: bytes) -> None:
        self._call, self._journal, self._state = router.call, journal, state
        self._digest_key = key
        journal.machines.append(self._state.apply)
        router.serve({core.Judge: self.judge, core.Release: self.release}, to=["gate"])
        router.serve({core.Deliver: self.deliver}, to=["gate"])
        router.serve({core.Rule: self.rule, core.Resolve: self.resolve}, to=["capabilities"])
        router.serve({core.TopUp: self.top_up}, to=["capabilities"])
        router.serve({core.Reserve: self.reserve, core.Pin: self.pin}, to=["tools"])
        router.serve({core.Dispatch: self.dispatch, core.Settle: self.settle}, to=["tools"])
        router.serve({core.Rush: self.rush, core.Abandon: self.abandon}, to=["tools"])
        router.serve({core.Lease: self.lease, core.Forfeit: self.forfeit}, to=["gate"])
        router.serve({core.Follow: self.follow, core.Accept: self.accept}, to=["capabilities"])

    async def judge(self, call: core.Reserve) -> None:
        why, asked, _ = self._decide(call, task := await self._authorised(call))
        if isinstance(why, Refusal) and why.code == "Denied":
            await self._refuse(why, call, task, asked)

    async def reserve(self, call: core.Reserve) -> bytes | None:
        task = await self._authorised(call)
        payloads = call.case.evidence | {"args": [call.args]}
        _, sealed = await self._call(core.Seal(task.slot, payloads))
        event, asked, now_ns = self._decide(call, task)
        if isinstance(event, Refusal):
            if event.code == "ApprovalPending":  # Asking again is how an agent waits.
                raise replace(event, recorded=True).error()
            await self._refuse(event, call, task, asked)
        plain = isinstance(event, ev.Reserved) and not (
            event.risk or event.concerns or event.approval or event.lender
        )
        if plain and call.case.free:
            return None
        # A reservation need not wait for the disk: its dispatch comes later in the same log.
        fact, first = (
            ev.record(event, call.call, task, sealed, now_ns),
            self._state.result(asked.key),
        )
        await self._journal.commit(fact, durable=not isinstance(event, ev.Reserved))
        if isinstance(event, ev.Held):
            raise replace(Hold(fact, event).refusal(), recorded=True).error()
        return await self._call(core.Unseal(first)) if isinstance(event, ev.Repeated) else None

    async def rush(self, call: core.Rush) -> bytes | None:
        if (first := await self.reserve(call)) is None:
            await self.dispatch(call)
        return first

    async def release(self, call: core.Release) -> None:
        await self.reserve(call)
        if effect := self._state.open.get(call.call):
            await self._follow_up(effect.record, ev.Settled("released"), {})
        elif not call.case.free:
            raise Unavailable("the reservation was lost, and nothing is charged; call again")

    async def deliver(self, call: core.Deliver) -> None:
        effect = self._state.by_key.get(key := self._digest(call.agent, call.key))
        if effect and effect.terms.joins and effect.state == "committed":
            await self._follow_up(effect.record, ev.Delivered(key), {})

    async def rule(self, call: core.Rule) -> None:
        hold = self._state.holds.live(time.time_ns()).get(call.hold)
        sealed = await self._seal_beside(hold, note=call.note) if hold else {}
        hold = self._state.holds.live(time.time_ns()).get(call.hold)
        # An approval may be taken back until it is used. A denial stands.
        if not (hold and self._decides(call, hold)) or hold.approved in (False, call.approved):
            raise Invalid(f"no call waits for your word as {call.hold}; see hkos approvals")
        await self._follow_up(hold.record, ev.Ruled(call.approved), sealed, call.uid)

    async def resolve(self, call: core.Resolve) -> None:
        effect = self._state.doubts.get(call.effect)
        if effect := effect if effect and self._decides(call, effect) else None:
            sealed = await self._seal_beside(effect, result=call.result)
        if not (effect and call.effect in self._state.doubts):
            raise Invalid(f"no effect waits for your word as {call.effect}; see hkos effects")
        await self._follow_up(effect.record, ev.Resolved(call.applied), sealed, call.uid)

    async def top_up(self, call: core.TopUp) -> None:
        if call.amount <= 0:
            raise Invalid("a grant must be above zero")
        _, sealed = await self._journal.seal(core.HOST_SLOT, note=call.note)
        granted = ev.Granted(call.level, call.unit, call.amount)
        await self._journal.record(granted, sealed=sealed, uid=call.uid)

    async def pin(self, call: core.Pin) -> bool:
        _, sealed = await self._journal.seal(core.HOST_SLOT, description=call.description)
        digest = self._digest(call.description)
        if event := self._state.decide_pin(call.tool, digest):
            await self._journal.record(event, sealed=sealed)
        return self._state.pinned[call.tool] == digest

    async def accept(self, call: core.Accept) -> None:
        if self._state.suspended.get(call.tool) != call.digest:
            raise Invalid(f"{call.tool} is not suspended with that description; see hkos tools")
        await self._journal.record(ev.Pinned(call.tool, call.digest), uid=call.uid)

    async def dispatch(self, call: core.Reserve) -> None:
        task = await self._authorised(call)
        event = self._state.decide_dispatch(call.call, task, self._fingerprint(call, task))
        if isinstance(event, Refusal):
            raise event.error()
        await self._journal.record(event, call.call, task)

    async def settle(self, call: core.Settle) -> None:
        if effect := self._state.open.get(call.call):
            sealed = await self._seal_beside(effect, result=call.result)
            if event := self._state.decide_settle(call.call, call.outcome):
                await self._follow_up(effect.record, event, sealed)

    async def abandon(self, call: core.Abandon) -> None:
        for lost in sorted(self._state.open.keys() - set(call.running)):
            await self.settle(core.Settle(lost, "in_doubt", b'"the kernel was cut off"'))

    async def lease(self, call: core.Lease) -> core.Grant:
        if not (call.used >= 0 and 0 <= call.need <= call.want):
            raise Invalid("a lease counts tokens, and cannot go below zero")
        last, terms = self._state.leases.get(call.task, (None, ev.Leased({}, 0, 0)))
        # A lease may shrink after its task has ended, but only a live task's may grow.
        if last is None or call.want > terms.held:
            task = await self._call(core.Check(call.task))
            terms = replace(terms, limits=task.limits["tokens"])
            last = ev.record(terms, "", task, {}, 0)
        event, grant = self._state.decide_lease(call, terms.limits, now_ns=(now := time.time_ns()))
        await self._journal.commit(replace(last, at_ns=now, event=event))
        return grant

    async def forfeit(self, _: core.Forfeit) -> None:
        for task, (_stamp, lease) in list(self._state.leases.items()):
            await self.lease(core.Lease(task, lease.held, 0, 0))

    async def follow(self, call: core.Follow) -> None:
        self._state.apply(call.record)

    def _decide(self, call: core.Reserve, task: Task) -> tuple[Decision, ev.Reserved, int]:
        """Also gives what was asked, and when."""
        key = None if call.key is None else self._digest(task.agent, call.key)
        terms = task.limits["risk"], self._fingerprint(call, task), key, call.case.joins
        args, asked = arguments.parse(call.args), ev.Reserved(call.tool, 0, *terms)
        now_ns = time.time_ns()
        return self._state.decide_reserve(call, asked, task, args, now_ns=now_ns), asked, now_ns

    async def _refuse(
        self, why: Refusal, call: core.Reserve, task: Task, asked: ev.Reserved
    ) -> NoReturn:
        what = "call", call.tool, asked.fingerprint, None if asked.joins else asked.key
        shown = {name: part for name, parts in call.case.evidence.items() for part in parts}
        await self._journal.refuse(why, what, call.call, task, **shown, args=call.args)

    def _decides(self, order: core.Order, about: Hold | Effect) -> bool:
        domain = about.terms.lender or about.record.domain
        return self._state.policy.admits(order.uid, self._state.policy.approvers, domain)

    async def _follow_up(
        self, first: ev.Record, event: ev.AnyEvent, sealed: ev.Sealed, uid: int | None = None
    ) -> None:
        at_ns = time.time_ns()
        await self._journal.commit(replace(first, at_ns=at_ns, event=event, sealed=sealed, uid=uid))

    async def _seal_beside(self, first: Effect | Hold, **payloads: bytes) -> ev.Sealed:
        slot = ev.slot_of(first.record.sealed["args"][0])
        return (await self._journal.seal(slot, **payloads))[1]

    async def _authorised(self, call: core.Reserve) -> Task:
        return await self._call(core.Check(call.task, ("call", call.tool)))

    def _fingerprint(self, call: core.Reserve, task: Task) -> str:
        # With the domain in it, an agent that has moved gets neither a rerun nor the old result.
        return self._digest(task.domain, task.agent, call.tool, call.args)

    def _digest(self, *parts: object) -> str:
        return hmac.digest(self._digest_key, msgpack.encode(parts), "sha256")[:16].hex()
