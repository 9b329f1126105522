"""Which recorded verdicts another policy changes, and what that is worth in risk."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi import arguments
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, KernelError, Refusal
from hkos.abi.origins import Origin
from hkos.abi.policy import SCALE, ToolRule, closest
from hkos_policies.schema import Config
from hkos_tcb.pricing import price
from hkos_userland.forensics.replay import again, findings
from hkos_userland.forensics.replay.calls import Call, Calls, Ruling, Untold
from hkos_userland.forensics.replay.findings import Subject, Verdict, kind
from hkos_userland.forensics.replay.parallel import Parallel
from hkos_userland.forensics.replay.seen import Seen
from hkos_userland.forensics.replay.world import World, beginning
from hkos_userland.forensics.selection import ALL, Selection
from hkos_userland.forensics.source import Source

NOT_SIMULATED = (
    "The agent's later behaviour is not simulated: every call is judged as it was recorded,"
    " though an agent that got another answer might have gone on differently."
)
PART_ONLY = (
    "A bundle lacks what other tasks spent, so a budget that they share may have had less left."
)


class Change(Subject, frozen=True, kw_only=True):
    recorded: Verdict
    otherwise: Verdict
    rule: list[str]
    """The lines of the other policy that stop it, where a table of a tool has them."""
    origins: list[Origin]
    """The targets that it cannot trace."""
    risk: float
    """Of an effect that ran and would not have, or that did not run and would have."""


class Outcome(Struct, frozen=True):
    judged: int
    undecided: dict[Untold, int]
    changes: list[Change]
    repriced: int
    """Calls that both policies allow, at different prices."""
    risk_stopped: float
    risk_held: float
    """The part of `risk_stopped` that would have waited for an approver."""
    risk_let_through: float
    notes: list[str]


def whatif(source: Source, config: Config, selection: Selection = ALL) -> Outcome:
    """The other policy rules from the first record on. `selection` says what is reported."""
    if not any(source.records(selection)):  # "No verdict changes" would be a false comfort.
        raise Invalid("no record meets these filters; try them on hkos audit log")
    trial = _Trial(source, config)
    for seq, record, call in Calls(source):
        if call:
            trial.judge(call, again.own(source, record) and selection.admits(seq, record))
        trial.follow(seq, record, judged=call is not None)
    changes = list(trial.changes.values())

    def risk(recorded: bool, *verdicts: str) -> float:
        chosen = (c for c in changes if (c.recorded.verdict == "allowed") == recorded)
        return round(sum(c.risk for c in chosen if c.otherwise.verdict in verdicts), 6)

    return Outcome(
        trial.judged,
        dict(+trial.undecided),
        changes,
        trial.repriced,
        risk_stopped=risk(True, "held", "refused"),
        risk_held=risk(True, "held"),
        risk_let_through=risk(False, "allowed"),
        notes=[NOT_SIMULATED] + [PART_ONLY] * (not source.whole),
    )


class _Trial:
    def __init__(self, source: Source, config: Config) -> None:
        self._actual = World(beginning(source), metered=True)
        self._other = Parallel(beginning(source), config, self._actual)
        self._seen, self._whole = Seen(source, self._actual.state, self._other.policy), source.whole
        self.judged = self.repriced = 0
        self.undecided = Counter[Untold]()
        self.changes: dict[int, Change] = {}
        self._early: dict[str, Call] = {}
        """Effects that ran here although they did not then, by their digests."""
        self._stopped: dict[str, int] = {}
        """The record of each that ran then and did not here, by its id."""

    def judge(self, call: Call, wanted: bool) -> None:
        was = kind(call.recorded)
        if call.waits:  # It shares the fate of the call that was held.
            return
        if call.untold:
            self.undecided[call.untold] += wanted
            self._other.concede(call)
            return
        then = again.decide(self._actual, call)
        if (first := self._early.get(call.digest)) and _retries(call, first):
            # It comes again only because it was stopped. Here it went through the first time.
            self.judged += wanted
            if isinstance(call.recorded, ev.Reserved):
                self._other.concede(call, charged=False)
                self._discount(self._early.pop(call.digest).seq)
            return
        ruling, origins = self._otherwise(call)
        if was != kind(ruling) == kind(then) and call.action != "start":
            # The log does not give its verdict under either policy, so neither is the cause.
            self.undecided[Untold.UNRECORDED if self._whole else Untold.OUTSIDE] += wanted
            self._other.concede(call)
            return
        self._other.enact(call, ruling)
        self.judged += wanted
        if was == kind(ruling):
            self.repriced += wanted and was == "allowed" and _risk(ruling) != _risk(call.recorded)
            return
        if was == "allowed":
            self._stopped[call.record.call] = call.seq
        elif kind(ruling) == "allowed" and (was == "held" or isinstance(ruling, ev.Reserved)):
            self._early[call.digest] = call
        if wanted:
            self.changes[call.seq] = self._change(call, ruling, origins)

    def follow(self, seq: int, record: ev.Record, *, judged: bool) -> None:
        if not judged:
            self._other.apply(record)
        if why := again.follow(self._actual, record):
            raise KernelError(f"record {seq} is not one of the core's: {why.message}")
        self._seen.note(record)
        match record.event:
            case ev.Settled(outcome="not_applied") | ev.Resolved(applied=False):
                self._discount(self._stopped.pop(record.call, None))

    def _otherwise(self, call: Call) -> tuple[Ruling, list[Origin]]:
        if isinstance(call.recorded, ev.TaskStarted):
            return self._other.started(call.recorded.task, call.began_ns), []
        if call.recorded is None:
            self._actual.spend(call)
        call, origins = self._seen.otherwise(self._other.adapt(call))
        return self._other.judge(call, lambda ruling: kind(ruling) == kind(call.recorded)), origins

    def _discount(self, seq: int | None) -> None:
        """The effect happens under both policies, or under neither."""
        if seq in self.changes:
            self.changes[seq] = replace(self.changes[seq], risk=0)

    def _change(self, call: Call, ruling: Ruling, origins: list[Origin]) -> Change:
        recorded, otherwise = findings.verdict(call.recorded), findings.verdict(ruling)
        risk = 0
        if otherwise.verdict == "allowed":
            risk = _risk(ruling)
        elif recorded.verdict == "allowed" and not isinstance(call.recorded, ev.Repeated):
            risk = _risk(call.recorded) or self._price(call)
        tools = self._other.config.tools
        table = closest({name: name for name in tools}, call.target)
        lines = [
            f"[tools.{table}] {key} = {getattr(tools[table], key)!r}"
            for key in otherwise.rules
            if table and key in ("deny_if", "approve_if", "risk")
        ]
        return Change(
            **findings.subject(call),
            recorded=recorded,
            otherwise=otherwise,
            rule=lines,
            origins=[o for o in origins if not o.trusted and "provenance" in otherwise.rules],
            risk=risk / SCALE,
        )

    def _price(self, call: Call) -> int:
        """By the other policy, for a call that cost nothing then."""
        rule = closest(self._other.policy.tools, call.target)
        if call.action != "call" or not (rule and call.args):
            return 0
        quote = price(call.target, ToolRule(True, rule.risk), arguments.parse(call.args))
        return 0 if isinstance(quote, Refusal) else quote[0]


def _risk(ruling: Ruling) -> int:
    return ruling.risk if isinstance(ruling, ev.Reserved) else 0


def _retries(call: Call, first: Call) -> bool:
    """Of two identical calls. A hold and an idempotency key both outlive their task."""
    if first.key and call.key:
        return first.key == call.key
    if isinstance(first.recorded, ev.Held):
        return call.record.at_ns < first.recorded.expires_ns
    return first.task == call.task
