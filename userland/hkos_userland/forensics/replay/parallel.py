"""A world under another policy. It takes operators' acts from the log, and its own verdicts."""

from msgspec.structs import replace

from hkos.abi import records as ev
from hkos.abi.errors import Denied, Refusal
from hkos.abi.policy import Limit, Policy, closest, covers
from hkos.abi.tasks import Task
from hkos_fastpath.tools.mcp.names import read_by
from hkos_policies.policy import build, kernel_runs, memory_tool, models, server_of
from hkos_policies.schema import Config
from hkos_userland.forensics.replay import starts
from hkos_userland.forensics.replay.calls import Call, Ruling
from hkos_userland.forensics.replay.world import World
from hkos_userland.forensics.state import State


class Parallel(World):
    def __init__(self, state: State, config: Config, actual: World) -> None:
        """It hears of each record before `actual` does."""
        self.config, self.policy, self._actual = config, build(config), actual
        super().__init__(state, metered=True)
        self._take(ev.Record(0, ev.Reloaded(self.policy)))
        self.past.policies = [(0, self.policy)]

    def apply(self, record: ev.Record) -> None:
        """Of a record that is no verdict, as much as still has a meaning here."""
        admission, live = self.state.admission, self.state.capabilities.tasks
        match event := record.event:
            case ev.Booted():
                self._take(replace(record, event=replace(event, policy=self.policy)))
            case ev.TaskEnded() | ev.KeyRevoked() | ev.Paused() | ev.Resumed():
                tasks = [id for id in event.tasks if id in live]
                self._take(replace(record, event=replace(event, tasks=tasks)))
            case ev.Revoked():
                self._take(replace(record, event=self._revoked(event)))
            case ev.Ruled():
                ruled = self._actual.state.admission.holds.live(record.at_ns).get(record.call)
                if hold := ruled and admission.holds.find(ruled.terms.fingerprint, record.at_ns):
                    self._take(replace(record, call=hold.record.call))
            case ev.Dispatched() | ev.Settled() if record.call in admission.open:
                self._take(record)
            case ev.Resolved() if record.call in admission.doubts:
                self._take(record)
            case ev.Delivered(key=key) if key in admission.by_key:
                self._take(record)
            case ev.KeyCreated() | ev.Granted() | ev.Erased() | ev.Recovered() | ev.Reconciled():
                self._take(record)

    def started(self, task: Task, at_ns: int) -> Ruling:
        if task.agent not in self.policy.agents:
            return Denied.because(f'the policy has no agent "{task.agent}"')
        asked = starts.asked_for(task, self._actual.state.capabilities, at_ns)
        return self.start(asked, task, at_ns)

    def adapt(self, call: Call) -> Call:
        """Only a model's call to a tool that the kernel does not run is the agent's own."""
        own = "." in call.record.call and not kernel_runs(self.config, call.target)
        return replace(call, agents_own=own)

    def enact(self, call: Call, ruling: Ruling) -> None:
        record = call.record
        match ruling:
            case ev.Reserved():
                self._charge(call, ruling)
            case ev.Held() | ev.TaskStarted():
                self._take(replace(record, event=ruling))
            case Refusal() if isinstance(call.recorded, ev.TaskStarted):
                self.past.add(record.task, ruling, record.at_ns)
            case None:
                self.spend(call)

    def concede(self, call: Call, *, charged: bool = True) -> None:
        """Take the log's word for a call that cannot be judged here."""
        if isinstance(ruling := call.recorded, ev.Reserved):
            admission = self.state.admission
            taken = ruling.key in admission.by_key or ruling.key in admission.done
            key, risk = None if taken else ruling.key, ruling.risk * charged
            ruling = replace(ruling, key=key, risk=risk, approval="")
        self.enact(call, ruling)

    def _charge(self, call: Call, terms: ev.Reserved) -> None:
        # Without amounts: a charge that is conceded need not fit.
        terms = replace(terms, limits=dict.fromkeys(terms.limits, Limit()))
        if isinstance(call.recorded, ev.Reserved):
            self._take(replace(call.record, event=terms))  # The log will say how it ended.
            return
        for event in (terms, ev.Dispatched(), ev.Settled("committed")):
            self._take(replace(call.record, event=event))

    def _revoked(self, event: ev.Revoked) -> ev.Revoked:
        """Capabilities are numbered anew here, so they are found by what they are for."""
        theirs, ours = self._actual.state.capabilities.tasks, self.state.capabilities.tasks
        tasks = [id for id in event.tasks if id in ours]
        revoked = [
            held.id
            for id in tasks
            for lost in theirs[id].capabilities
            for held in ours[id].capabilities
            if lost.id in event.capabilities
            if held.right == lost.right and covers(lost.resource, held.resource)
        ]
        return ev.Revoked(tasks, revoked)

    def _take(self, record: ev.Record) -> None:
        super().apply(record)

    def _fold(self, record: ev.Record) -> None:
        self.state.capabilities.apply(record)
        self.state.admission.apply(record)

    def _usable(self, key: ev.KeyCreated) -> ev.KeyCreated:
        """Its holder is a user of another host."""
        return replace(super()._usable(key), holder=None)

    def _resource(self, call: Call, task: Task) -> str:
        served = models(self.config)
        if call.action == "infer" and call.target not in served and "default" in served:
            return "default"
        if call.action in ("read", "write") and call.target.startswith(f"{call.record.domain}/"):
            return task.domain + call.target.removeprefix(call.record.domain)
        return call.target

    def _restore(self, call: Call, task: Task) -> Ruling:
        return None

    def _only_reads(self, call: Call, policy: Policy) -> bool:
        config, tool = self.config, call.target
        if read_by(config, tool) or memory_tool(config, tool):
            return tool not in policy.tools or super()._only_reads(call, policy)
        server = server_of(config, tool)
        trusted = server is not None and config.mcp[server].trust_annotations
        # The server's word is not in the log. What ran as a read, it is taken to call one.
        ran = isinstance(call.record.event, ev.Invoked)
        return trusted and ran and closest(policy.tools, tool) is None
