"""Whether every recorded verdict is the one that the rules give."""

from collections import Counter
from collections.abc import Collection

from msgspec import Struct, to_builtins

from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Refusal
from hkos_tcb.invariant import Halt
from hkos_userland.forensics.replay import findings, starts
from hkos_userland.forensics.replay.calls import Call, Calls, Ruling, Untold
from hkos_userland.forensics.replay.findings import Subject, Verdict
from hkos_userland.forensics.replay.world import LAG_NS, World, beginning
from hkos_userland.forensics.source import Source


class Difference(Subject, frozen=True, kw_only=True):
    recorded: Verdict
    replayed: Verdict
    differs_in: list[str]


class Replayed(Struct, frozen=True):
    agreed: dict[str, int]
    """By verdict."""
    undecided: dict[Untold, int]
    differences: list[Difference]


def replay(source: Source, tasks: Collection[str] = ()) -> Replayed:
    """With `tasks`, only their calls and their children's are judged."""
    world, agreed, undecided = World(beginning(source)), Counter[str](), Counter[Untold]()
    differences: dict[int, Difference] = {}
    family, suspended = set(tasks), set(world.state.admission.suspended)
    met: set[str] = set()
    for seq, record, call in Calls(source):
        match record.event:
            case ev.TaskStarted(task=started) if not family.isdisjoint(started.ancestors):
                family.add(started.id)
            case ev.Suspended(tool=tool):
                suspended.add(tool)
        wanted = own(source, record) and (not tasks or record.task in family)
        if wanted and tasks:
            met.add(record.task)
        if call and wanted:
            ruling = None if call.untold else decide(world, call)
            if not call.untold and agrees(call.recorded, ruling):
                agreed[findings.kind(ruling)] += 1
            elif why := call.untold or _excuse(source, world, call, ruling, suspended):
                undecided[why] += 1
            else:
                differences[seq] = _difference(call, ruling)
        if (why_not := follow(world, record)) and wanted:
            call = call or Call(seq, record, type(record.event).__name__, "", None, "", {}, 0)
            differences.setdefault(seq, _difference(call, why_not))
    if unknown := set(tasks) - met:
        raise Invalid(f"no task {min(unknown)} is recorded here; see hkos audit log")
    return Replayed(dict(agreed), dict(undecided), list(differences.values()))


def own(source: Source, record: ev.Record) -> bool:
    """A bundle has a few records of other tasks, and only so that its own can be applied."""
    return source.whole or record.task in getattr(source, "tasks", ())


def decide(world: World, call: Call) -> Ruling:
    if isinstance(started := call.recorded, ev.TaskStarted):
        asked = starts.asked_for(started.task, world.state.capabilities, call.began_ns)
        return world.start(asked, started.task, call.began_ns)
    return world.judge(call, lambda ruling: agrees(call.recorded, ruling))


def follow(world: World, record: ev.Record) -> Refusal | None:
    """Apply a record. If the core could not have, say why."""
    try:
        world.apply(record)
    except Halt as broken:
        return Invalid.because(f"the core would have stopped: {broken}")
    except LookupError as missing:
        return Invalid.because(f"it refers to {missing}, which the log does not have by then")
    return None


def agrees(recorded: Ruling, ruling: Ruling) -> bool:
    match recorded, ruling:
        case Refusal() as one, Refusal() as other:
            return one.code == other.code
        case ev.TaskStarted() as first, ev.TaskStarted() as again:
            return starts.alike(first, again)
    return recorded == ruling


def _excuse(
    source: Source, world: World, call: Call, ruling: Ruling, suspended: set[str]
) -> Untold | None:
    """Why the records at hand could not give the recorded ruling, though the rules might."""
    recorded, admission = call.recorded, world.state.admission
    if call.waits and call.fingerprint != call.digest:
        return Untold.UNRECORDED  # There was such a hold, and it may have been ruled on meanwhile.
    if call.waits and not (source.whole and world.past.since_ns == 0):
        return Untold.OUTSIDE
    if isinstance(recorded, Refusal) and not isinstance(ruling, Refusal):
        short = recorded.code == "OverBudget"
        if call.target in suspended and not call.by_core:
            return Untold.NO_VERDICT
        if call.action == "connect" or (call.action == "infer" and short):
            return Untold.UNRECORDED  # It hung on a lookup, or on other calls in flight.
        if short and call.by_core and call.task not in world.state.capabilities.tasks:
            return Untold.UNRECORDED  # The task ended meanwhile, and its account with it.
    if not call.by_core and call.began_ns - LAG_NS < world.past.since_ns:
        return Untold.OUTSIDE
    if source.whole:
        return None
    unheld = not admission.holds.find(call.fingerprint, call.record.at_ns)
    match recorded:
        case Refusal(code="OverBudget"):
            outside = findings.kind(ruling) != "refused"
        case Refusal():
            denied = "operator" in findings.verdict(recorded).rules
            outside = (denied and unheld) or call.task not in world.past.tasks
        case ev.Reserved(approval=approval, key=key, risk=risk):
            redone = key and not risk and key not in admission.by_key
            outside = bool((approval and unheld) or redone)
        case _:
            outside = isinstance(recorded, ev.Restored)  # Its versions count others' writes.
    return Untold.OUTSIDE if outside else None


def _difference(call: Call, ruling: Ruling) -> Difference:
    recorded, replayed = findings.verdict(call.recorded), findings.verdict(ruling)
    fields = ["verdict"]
    if type(ruling) is type(call.recorded) and recorded.verdict == replayed.verdict:
        one, other = (
            to_builtins(getattr(each, "task", each)) or {} for each in (call.recorded, ruling)
        )
        fields = sorted(name for name in one | other if one.get(name) != other.get(name))
    return Difference(
        **findings.subject(call), recorded=recorded, replayed=replayed, differs_in=fields
    )
