"""The part of a snapshot that an incident needs, where the log's head is retired."""

from collections.abc import Iterable

from hkos.abi import records as ev
from hkos.abi.policy import Limits
from hkos_tcb.admission import Admission, Effect
from hkos_tcb.budgets import Budgets
from hkos_tcb.capabilities import Capabilities
from hkos_tcb.holds import Holds
from hkos_tcb.ledger import Ledger
from hkos_tcb.snapshots import Snapshot
from hkos_userland.forensics.bundle.contents import Contents, levels_of, marks_of
from hkos_userland.forensics.selection import keys_of


def inherited(whole: Snapshot, contents: Contents) -> Snapshot:
    rights = _capabilities(whole.capabilities, contents)
    admission = _admission(whole.admission, contents, rights)
    return Snapshot(whole.chain, rights, admission, _ledger(whole.ledger, contents))


def _capabilities(whole: Capabilities, contents: Contents) -> Capabilities:
    events = contents.events()
    ids = contents.tasks.union(*(each.tasks for each in events if isinstance(each, ev.KeyRevoked)))
    tasks = {id: task for id, task in whole.tasks.items() if id in ids}
    keys = {task.key for task in tasks.values()}
    keys |= {each.task.key for each in events if isinstance(each, ev.TaskStarted)}
    under = {group: {id: None for id in its if id in ids} for group, its in whole.under.items()}
    return Capabilities(
        whole.policy,
        {digest: key for digest, key in whole.keys.items() if key.key in keys},
        tasks,
        {id: run for id, run in whole.unreviewed.items() if id in contents.tasks},
        {group: its for group, its in under.items() if its},
    )


def _admission(whole: Admission, contents: Contents, rights: Capabilities) -> Admission:
    tasks, marks = contents.tasks, contents.marks

    def matters(record: ev.Record) -> bool:
        return record.task in tasks or not marks.isdisjoint(marks_of(record))

    def among(effects: dict[str, Effect]) -> dict[str, Effect]:
        return {name: effect for name, effect in effects.items() if matters(effect.record)}

    levels = {level for event in contents.events() for level in levels_of(event)}
    levels.update(*(levels_of(ev.TaskStarted(task)) for task in rights.tasks.values()))
    tools = {getattr(event, "tool", None) for event in contents.events()}
    running, holds = among(whole.open), whole.holds.by_fingerprint
    leases = {task: lease for task, lease in whole.leases.items() if task in tasks}
    return Admission(
        policy=whole.policy,
        risk=_budgets(
            whole.risk, levels, ((e.terms.limits, e.terms.risk) for e in running.values())
        ),
        tokens=_budgets(whole.tokens, levels, ((e.limits, e.held) for _, e in leases.values())),
        open=running,
        doubts=among(whole.doubts),
        by_key=among(whole.by_key),
        done={key: done for key, done in whole.done.items() if key in marks or done[0] in marks},
        holds=Holds({mark: hold for mark, hold in holds.items() if matters(hold.record)}),
        leases=leases,
        pinned={tool: digest for tool, digest in whole.pinned.items() if tool in tools},
        restored=whole.restored,
    )


def _budgets(whole: Budgets, levels: set[str], reserved: Iterable[tuple[Limits, int]]) -> Budgets:
    """As in the rest of a bundle, a shared level shows nothing of what other tasks spent."""
    own = {k: v for k, v in whole.accounts.items() if k in levels and k.startswith("task ")}
    part = Budgets(whole.unit, own, {k: v for k, v in whole.grants.items() if k in levels})
    for limits, amount in reserved:
        for level in limits:
            if not level.startswith("task "):
                part.accounts[level].reserved += amount
    return part


def _ledger(whole: Ledger, contents: Contents) -> Ledger:
    events = contents.events()
    restored = {each.checkpoint for each in events if isinstance(each, ev.Restored)}
    writers = {record.task for record in contents.records.values()}
    latest = {task: id for task, id in whole.latest.items() if task in writers}
    points = (whole.checkpoints.get(id) for id in (*restored, *latest.values()))
    lines = {point.line: whole.lines[point.line] for point in points if point}
    keys = {key for each in events if not isinstance(each, ev.Erased) for key in keys_of(each)}
    read = {each.version for each in events if isinstance(each, ev.Read)}
    history = {key: [e for e in whole.history.get(key, ()) if e.version in read] for key in keys}
    return Ledger(
        version=whole.version,
        entries={key: whole.entries[key] for key in sorted(keys & whole.entries.keys())},
        history={key: history[key] for key in sorted(keys) if history[key]},
        checkpoints={id: whole.checkpoints[id] for line in lines.values() for id in line},
        lines=lines,
        latest=latest,
        written_by={key: line for key, line in whole.written_by.items() if line in lines},
    )
