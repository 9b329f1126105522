"""The core's state machines and the gate's checks, asked about a recorded call."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import cast

from msgspec.structs import replace

from hkos.abi import arguments, core
from hkos.abi import records as ev
from hkos.abi.errors import Denied, Invalid, KernelError, OverBudget, Refusal
from hkos.abi.policy import Policy, Right, ToolRule, closest
from hkos.abi.tasks import Rights, Task, check, gone, out_of_time
from hkos_fastpath.proxy.verdicts import Allowance, Target, listed
from hkos_fastpath.tools.mcp.names import READS
from hkos_policies import hosts
from hkos_tcb.capabilities import digest
from hkos_userland.forensics import trial
from hkos_userland.forensics.replay.calls import Call, Ruling
from hkos_userland.forensics.replay.past import Past, between
from hkos_userland.forensics.source import Source
from hkos_userland.forensics.state import State

SLACK_NS = 10**9
"""Between a look at the clock for a verdict, and the look for its record."""
LAG_NS = 10 * 10**9
"""The longest that news from the core takes to reach another process. Links time out sooner."""

NEEDS = {"call", "infer", "read", "write"}


def beginning(source: Source) -> State:
    """As it stood before the first record that is still there."""
    first, _ = next(iter(source.records()), (1, None))
    return source.state(first - 1)


class World:
    def __init__(self, state: State, *, metered: bool = False) -> None:
        """A `metered` world counts the tokens that calls used, in place of the gate's leases."""
        self.state, self.metered = state, metered
        self.past = Past(state.capabilities)
        self._apart = True
        """Whether admission may be in another process than the capabilities."""
        self._newcomers: dict[tuple[int, str], Task | Refusal] = {}
        for key in list(state.capabilities.keys.values()):
            state.capabilities.apply(ev.Record(0, self._usable(key)))
        for stamp, lease in list(state.admission.leases.values()) if metered else ():
            state.admission.apply(replace(stamp, event=ev.Leased(lease.limits, 0, 0)))

    def apply(self, record: ev.Record) -> None:
        match record.event:
            case ev.Booted(mode=mode):
                self._apart = mode == "micro"
            case ev.KeyCreated() as key:
                record = replace(record, event=self._usable(key))
            case ev.Leased() if self.metered:
                return
        self._fold(record)
        self.past.note(record)

    def spend(self, call: Call) -> None:
        """Count the tokens of a call that went through."""
        tasks = (task for task, _ in self._moments(call) if isinstance(task, Task))
        if call.tokens and (task := next(tasks, None)):
            self.state.admission.tokens.settle(
                task.limits["tokens"], reserved=0, spent=call.tokens, at_ns=call.record.at_ns
            )

    def start(self, asked: core.Start, task: Task, at_ns: int) -> Ruling:
        return self.state.capabilities.decide_start(asked, task.id, task.slot, now_ns=at_ns)

    def judge(self, call: Call, fits: Callable[[Ruling], bool]) -> Ruling:
        """The first ruling that `fits`, among all the states that the call may have met."""
        misfits = []
        for ruling in self._rulings(call):
            if fits(ruling):
                return ruling
            misfits.append(ruling)
        # The end of its task says least: the call may well have come before that.
        return min(misfits, key=lambda each: each in (gone(call.task), out_of_time(call.task)))

    def _fold(self, record: ev.Record) -> None:
        self.state.apply(record)

    def _usable(self, key: ev.KeyCreated) -> ev.KeyCreated:
        """The log has no key, so its id stands in."""
        return replace(key, digest=digest(key.key))

    def _rulings(self, call: Call) -> Iterator[Ruling]:
        # A refusal may be of a call that was cut short, so it is judged as of its end.
        at_ns = call.record.at_ns if isinstance(call.recorded, Refusal) else call.began_ns
        for now_ns in (at_ns, at_ns - SLACK_NS, at_ns + SLACK_NS // 100):
            for task, policy in self._moments(call):
                yield task if isinstance(task, Refusal) else self._rule(call, task, policy, now_ns)
        if call.recorded is None and call.fingerprint:
            # Its like may have been held, and ruled on, while it ran.
            yield from self._rulings(replace(call, fingerprint=""))

    def _moments(self, call: Call) -> Iterator[tuple[Task | Refusal, Policy]]:
        versions = self.past.tasks.get(call.task, [])
        if call.by_core and versions:
            yield versions[-1][1], self.state.capabilities.policy
            if not self._apart:
                return
        span = call.began_ns - LAG_NS, call.record.at_ns
        policies = between(self.past.policies, *span) or [self.state.capabilities.policy]
        yield from product(between(versions, *span), policies)
        if not versions or call.began_ns < versions[0][0]:
            # A conversation's first request is no task of the core's, and has its agent's rights.
            yield from ((self._newcomer(policy, call), policy) for policy in policies)

    def _newcomer(self, policy: Policy, call: Call) -> Task | Refusal:
        if (name := (id(policy), agent := call.record.agent)) not in self._newcomers:
            self._newcomers[name] = (
                replace(trial.new_task(State(()), policy, agent, 0), deadline_ns=None)
                if agent in policy.agents
                else Denied.because(f'the policy has no agent "{agent}"')
            )
        task = self._newcomers[name]
        return replace(task, id=call.task) if isinstance(task, Task) else task

    def _rule(self, call: Call, task: Task, policy: Policy, now_ns: int) -> Ruling:
        task = replace(task, labels=call.labels)
        need = (cast(Right, call.action), self._resource(call, task))
        rights = Rights(task.capabilities)
        if why := check(task, rights, need if call.action in NEEDS else None, now_ns=now_ns):
            agent = policy.agents.get(task.agent)
            watched = call.agents_own and agent and agent.observe
            return None if watched and why.code == "Denied" else why
        match call.action:
            case "call" if not self._only_reads(call, policy):
                return self._admit(call, task, policy, now_ns)
            case "infer" if self.metered:
                return self._meter(call, task)
            case "connect":
                return _connect(call.target, task)
            case "restore":
                return self._restore(call, task)
        return None

    def _resource(self, call: Call, task: Task) -> str:
        return call.target

    def _restore(self, call: Call, task: Task) -> Ruling:
        return self.state.ledger.decide_restore(task, call.target)

    def _only_reads(self, call: Call, policy: Policy) -> bool:
        """Whether the gate ran it as a read that no table describes, as it does some of MCP's."""
        if not isinstance(call.record.event, ev.Invoked) or "_" not in call.target:
            return False
        if call.target.rpartition("_")[2] in READS:
            return policy.tools.get(call.target, ToolRule(True)).irreversible
        return closest(policy.tools, call.target) is None

    def _admit(self, call: Call, task: Task, policy: Policy, now_ns: int) -> Ruling:
        admission, limits = self.state.admission, task.limits["risk"]
        rule = closest(policy.tools, call.target) or ToolRule(irreversible=True)
        if call.args is None and (rule.irreversible or rule.deny_if or rule.approve_if):
            return Invalid.because("arguments must be a JSON object")
        held_back = "restored" in getattr(call.recorded, "concerns", ())
        free = not (rule.irreversible or held_back)
        case = core.Case(bool(call.untraced), call.appealed, call.joins, free)
        reserve = core.Reserve(
            call.record.call, task.id, call.target, call.args or b"{}", case=case
        )
        # It was live then, but the account of a task that has ended since is closed.
        levels = {
            level: at for level, at in limits.items() if not admission.risk.closed({level: at})
        }
        asked = ev.Reserved(call.target, 0, levels, call.fingerprint, call.key, call.joins)
        at_ns = now_ns if isinstance(call.recorded, Refusal) else call.record.at_ns
        latest, admission.policy = admission.policy, policy
        ruling = admission.decide_reserve(
            reserve, asked, task, arguments.parse(reserve.args), now_ns=at_ns
        )
        admission.policy = latest
        if free and ruling == asked and not isinstance(call.recorded, ev.Reserved):
            return None
        return (
            replace(ruling, limits=limits) if isinstance(ruling, ev.Reserved | ev.Held) else ruling
        )

    def _meter(self, call: Call, task: Task) -> Refusal | None:
        tokens, limits = self.state.admission.tokens, task.limits["tokens"]
        if task.context_tokens is not None and call.prompt_tokens > task.context_tokens:
            return OverBudget.because(
                f"a prompt of {call.prompt_tokens} tokens is past the context budget of"
                f" {task.context_tokens}"
            )
        if (room := tokens.tightest(limits, call.record.at_ns)) and call.tokens > room[0]:
            why = tokens.shortfall(limits, *room)
            return OverBudget.because(f"a call of {call.tokens} tokens is refused: {why}")
        return None


def _connect(target: str, task: Task) -> Refusal | None:
    host, _, port = target.rpartition(":")
    try:
        aim = Target(hosts.normal(host.strip("[]")), int(port))
        Allowance(listed(task), f"[agents.{task.agent}]", 0).admit(aim)
    except KernelError as error:
        return error.refusal()
    except ValueError:
        return Denied.because(f"{target} is no host and port")
    return None
