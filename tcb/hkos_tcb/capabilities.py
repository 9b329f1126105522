"""Who may do what: API keys, tasks, and the tree of capabilities. No I/O.

The policy grants rights to an agent. A root task gets capabilities for some of them, and a child
for some of its parent's, each naming the one that it came from. Revoking walks that tree.
"""

import hashlib
from collections.abc import Iterator
from typing import get_args

from msgspec import Struct, field
from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.core import Start
from hkos.abi.errors import Denied, Invalid, Refusal
from hkos.abi.policy import AgentRule, Limit, Policy, covers, show
from hkos.abi.tasks import Capability, Rights, Task, check, gone
from hkos_tcb.invariant import invariant

MAX_DEPTH = 32
MAX_TASKS_PER_AGENT = 10_000
IGNORED = set(get_args(ev.HotEvent | ev.LedgerEvent | ev.AdmissionEvent))
"""Most records are these, and to match one against every case costs more than to log it."""


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Capabilities(Struct, dict=True):
    policy: Policy = field(default_factory=Policy)
    keys: dict[str, ev.KeyCreated] = {}
    tasks: dict[str, Task] = {}
    unreviewed: dict[str, tuple[Task, int | None]] = {}
    """Runs whose workspace is still to be applied or discarded, with who launched each."""
    under: dict[str, dict[str, None]] = {}
    """Live tasks in order of birth, under their agent, their key and each ancestor."""

    def __post_init__(self) -> None:
        self.rights = {id: Rights(task.capabilities) for id, task in self.tasks.items()}
        self._digests = {key.key: digest for digest, key in self.keys.items()}

    def identify(self, key: str) -> ev.KeyCreated | Refusal:
        known = self.keys.get(digest(key))
        if known is None or not self.runs(known.holder, known.agent):
            return Denied.because("this key is unknown or revoked; see hkos key list")
        return known

    def runs(self, uid: int | None, agent: str) -> bool:
        """Whether the policy has this agent, and lets this user run it."""
        rule = self.policy.agents.get(agent)
        return rule is not None and self.policy.admits(uid, self.policy.users, rule.domain)

    def find(self, id: str, uid: int | None) -> Task | None:
        """To a user, the tasks of another domain do not exist."""
        task = self.tasks.get(id)
        return task if task and self.policy.admits(uid, self.policy.users, task.domain) else None

    def find_unreviewed(self, id: str, uid: int | None) -> Task | None:
        """A workspace is its launcher's, and not the team's."""
        task, launcher = self.unreviewed.get(id, (None, None))
        mine = task and uid == launcher and self.policy.admits(uid, self.policy.users, task.domain)
        return task if mine or uid in self.policy.operators else None

    def subtree(self, task: str) -> list[str]:
        return [task, *self.under.get(task, ())]

    def decide_start(
        self, call: Start, id: str, slot: int, *, now_ns: int
    ) -> ev.TaskStarted | Refusal:
        if isinstance(key := self.identify(call.key), Refusal):
            return key
        if len(self.under.get(f"agent {key.agent}", ())) >= MAX_TASKS_PER_AGENT:
            return Invalid.because(f"an agent may have {MAX_TASKS_PER_AGENT} tasks; close some")
        if id in self.tasks:
            return Invalid.because(f"task {id} has started already")
        if call.parent is None and key.run not in ("", id):
            return Denied.because("a run is one task; fork it")
        if call.parent is None:
            return _narrow(
                _source(key, self.policy.agents[key.agent], slot, now_ns), call, id, now_ns
            )
        parent = self.tasks.get(call.parent)
        if parent is None or parent.key != key.key:
            return gone(call.parent)
        if len(parent.ancestors) >= MAX_DEPTH:
            return Invalid.because(f"tasks may be forked {MAX_DEPTH} deep; fork from an ancestor")
        late = check(parent, self.rights[parent.id], None, now_ns=now_ns)
        return late or _narrow(parent, call, id, now_ns)

    def decide_pause(self, task: Task, paused: bool) -> ev.Paused | ev.Resumed | Refusal:
        if not paused and (above := [id for id in task.ancestors if self.tasks[id].paused]):
            return Invalid.because(f"task {task.id} is paused with {above[0]}; resume that")
        return (ev.Paused if paused else ev.Resumed)(self.subtree(task.id))

    def decide_revoke(self, capability: str, uid: int | None = None) -> ev.Revoked | Refusal:
        holder = self.find(capability.rpartition(".")[0], uid)
        if holder is None or all(held.id != capability for held in holder.capabilities):
            return Invalid.because(f"no live capability is called {capability}; see hkos ps TASK")
        tasks, revoked = self.subtree(holder.id), {capability}
        for task in tasks:
            revoked |= {held.id for held in self.tasks[task].capabilities if held.parent in revoked}
        return ev.Revoked(tasks, sorted(revoked))

    def decide_revoke_key(self, key: str, uid: int | None = None) -> ev.KeyRevoked | Refusal:
        known = self.keys.get(self._digests.get(key, ""))
        if not (
            known and (uid is None or uid in self.policy.operators or self.runs(uid, known.agent))
        ):
            return Invalid.because("no live key has that id; see hkos key list")
        return ev.KeyRevoked(key, list(self.under.get(f"key {key}", ())))

    def decide_taint(self, task: Task, labels: list[str]) -> ev.Tainted:
        # One program holds a whole tree of tasks, so what one has seen, all have.
        return ev.Tainted(self.subtree(task.root), sorted(labels))

    def apply(self, record: ev.Record) -> None:
        if type(record.event) in IGNORED:
            return
        match record.event:
            case ev.Booted(policy=policy) | ev.Reloaded(policy=policy):
                self._adopt(policy)
            case ev.KeyCreated() as key:
                self.keys[key.digest], self._digests[key.key] = key, key.digest
            case ev.KeyRevoked(key=key, tasks=tasks):
                self._drop(tasks)
                self.keys.pop(self._digests.pop(key, ""), None)
            case ev.TaskStarted(task=task):
                if task.ancestors:
                    find = self.rights[task.ancestors[-1]].find
                    invariant(
                        all(find(c.right, c.resource) for c in task.capabilities), "narrowing"
                    )
                self._put(task)
                if self._key_of(task).run == task.id:
                    self.unreviewed[task.id] = task, record.uid
                for group in _groups(task):
                    self.under.setdefault(group, {})[task.id] = None
            case ev.TaskEnded(tasks=tasks):
                self._drop(tasks)
            case ev.Paused(tasks=tasks) | ev.Resumed(tasks=tasks):
                for task in map(self.tasks.__getitem__, tasks):
                    self._put(replace(task, paused=isinstance(record.event, ev.Paused)))
            case ev.Reviewed(step=step) if step != "applying":
                del self.unreviewed[record.task]
            case ev.Revoked(tasks=tasks, capabilities=revoked):
                for task in map(self.tasks.__getitem__, tasks):
                    kept = [held for held in task.capabilities if held.id not in revoked]
                    self._put(replace(task, capabilities=kept))
            case ev.Tainted(tasks=tasks, labels=labels):
                for task in map(self.tasks.__getitem__, tasks):
                    self._put(
                        replace(task, labels=dict.fromkeys(labels, record.call) | task.labels)
                    )

    def _adopt(self, policy: Policy) -> None:
        """Bring live tasks under a new policy. None gains a right by it."""
        self.policy = policy
        for task in reversed(list(self.tasks.values())):  # A run's key outlasts its children.
            rule, holder = policy.agents.get(task.agent), self._key_of(task).holder
            if rule is None or rule.domain != task.domain or not self.runs(holder, task.agent):
                self._drop([task.id])
                continue
            kept = [
                replace(held, resource=name if covers(held.resource, name) else held.resource)
                for held in task.capabilities
                for name in rule.grants.get(held.right, ())
                if covers(held.resource, name) or covers(name, held.resource)
            ]
            kept = list(dict.fromkeys(kept))
            limits = {unit: levels | rule.limits[unit] for unit, levels in task.limits.items()}
            context = _least(task.context_tokens, rule.context_tokens)
            bounded = replace(
                task, context_tokens=context, priority=min(task.priority, rule.priority)
            )
            self._put(replace(bounded, capabilities=kept, limits=limits))

    def _put(self, task: Task) -> None:
        self.tasks[task.id], self.rights[task.id] = task, Rights(task.capabilities)

    def _key_of(self, task: Task) -> ev.KeyCreated:
        return self.keys[self._digests[task.key]]

    def _drop(self, tasks: list[str]) -> None:
        for id in reversed(tasks):
            if self._key_of(task := self.tasks.pop(id)).run == id:
                del self.keys[self._digests.pop(task.key)]
            for group in _groups(task):
                self.under.get(group, {}).pop(id, None)
                if not self.under.get(group):
                    self.under.pop(group, None)
            self.under.pop(id, None)
            del self.rights[id]


def _groups(task: Task) -> list[str]:
    return [f"agent {task.agent}", f"key {task.key}", *task.ancestors]


def _least(*bounds: int | None) -> int | None:
    return min((bound for bound in bounds if bound is not None), default=None)


def _granted(rule: AgentRule) -> Iterator[Capability]:
    return (Capability("", right, name) for right, names in rule.grants.items() for name in names)


def _source(key: ev.KeyCreated, rule: AgentRule, slot: int, now_ns: int) -> Task:
    """All that the policy gives an agent, as a nameless task for root tasks to narrow."""
    whole = Task("", key.agent, rule.domain, key.key, slot, rule.priority, [], rule.limits)
    deadline_ns = None if rule.time_ns is None else now_ns + rule.time_ns
    held, context = list(_granted(rule)), rule.context_tokens
    whole = replace(whole, confined=bool(key.run))
    return replace(whole, capabilities=held, context_tokens=context, deadline_ns=deadline_ns)


def _narrow(parent: Task, call: Start, id: str, now_ns: int) -> ev.TaskStarted | Refusal:
    """The task that `call` asks for, if `parent` holds all of it."""

    def lacks(what: str) -> Refusal:
        holder = f"task {parent.id}" if parent.id else f'agent "{parent.agent}"'
        return Denied.because(f"{holder} cannot pass on {what}, which it lacks; ask for less")

    rights = Rights(parent.capabilities)
    sources = [(held, held.resource) for held in parent.capabilities if held.right not in call.only]
    for right, names in call.only.items():
        for name in names:
            # A star anywhere else would let `a**` pass for `a*`.
            if "*" in name[:-1] or not (held := rights.find(right, name)):
                return lacks(f'the right to {right} "{name}"')
            sources.append((held, name))
    limits = dict(parent.limits)
    for unit, amount in call.budgets.items():
        totals = (limit.amount for limit in limits[unit].values() if limit.window_ns is None)
        if parent.id and _least(amount, *totals) != amount:
            return lacks(f"a budget of {show(amount, unit)} {unit}")
        limits[unit] = limits[unit] | {f"task {id}": Limit(amount)}
    if call.priority is not None and call.priority > parent.priority:
        return lacks("a higher priority")
    child = replace(
        parent,
        id=id,
        ancestors=[*parent.ancestors, parent.id] if parent.id else [],
        capabilities=[
            Capability(f"{id}.{n}", held.right, name, held.id)
            for n, (held, name) in enumerate(sources, 1)
        ],
        limits=limits,
        priority=parent.priority if call.priority is None else call.priority,
        context_tokens=_least(parent.context_tokens, call.context_tokens),
        deadline_ns=_least(parent.deadline_ns, call.time_ns and now_ns + call.time_ns),
    )
    return ev.TaskStarted(child)
