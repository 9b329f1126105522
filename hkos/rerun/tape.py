"""Makes steps of the records of some tasks. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

from msgspec import json

from hkos.abi import records as ev
from hkos.abi.core import Payloads
from hkos.abi.errors import Refusal, ToolFailed
from hkos.abi.syscalls import context, memory
from hkos.abi.tasks import Task
from hkos.abi.tools import why_not_applied
from hkos.rerun import contexts
from hkos.rerun.steps import Call, Kind, Step
from hkos_fastpath.gate.calling import LEFT
from hkos_fastpath.tools.effects import failure
from hkos_policies.hosts import spell
from hkos_tcb.holds import Hold

_ID = re.compile(r"\b(c-[0-9a-f]{10})[0-9a-f]+(\.\d+)?\b")
"""A call's id names one life of the gate, and then counts the calls that entered it."""

_REFUSED: dict[str, Kind] = {
    "infer": "infer",
    "call": "call",
    "read": "read",
    "mem_list": "read",
    "mem_search": "read",
    "write": "write",
    "checkpoint": "checkpoint",
    "restore": "restore",
    "fork": "fork",
    "start": "fork",
    "connect": "connect",
}


class Tape:
    def __init__(
        self,
        roots: list[str],
        records: Iterable[tuple[int, ev.Record]],
        plain: Mapping[str, bytes],
        gone: Mapping[str, str],
    ) -> None:
        """`plain` has payloads by reference, and `gone` says what became of the others."""
        self.roots, self._plain, self._gone = roots, dict(plain), gone
        self.tasks: dict[str, Task] = {}
        self.goals: dict[str, bytes] = {}
        """Of children, which are told apart by nothing else."""
        self.ending = ""
        self._found: dict[tuple[str, str], Step] = {}
        records = list(contexts.folded(list(records), self._plain))
        self._sums = {r.call: type(r.event) for _, r in records if _sums_up(r.event)}
        """Calls on memory that have many records, each with the kind that comes last."""
        self._within: dict[str, list[tuple[ev.AnyEvent, Payloads, str]]] = defaultdict(list)
        for seq, record in records:
            self._take(seq, record)

        self.steps: list[Step] = []
        """The calls that the program must make, in the order in which they entered the gate."""
        self.asides: list[Step] = []
        """Those that it may make at any time, since clients make them unasked."""
        self.verdicts: dict[str, Step] = {}
        """On the tool calls in models' replies, by id."""
        for step in _as_they_entered(self._found.values()):
            record, kind = step.record, step.call.kind
            if "." in record.call:
                self.verdicts[record.call] = step
            elif kind in ("list", "connect") or self._starts_a_root(record):
                self.asides.append(step)
            else:
                self.steps.append(step)
                event = record.event
                by = event.task.ancestors[-1] if isinstance(event, ev.TaskStarted) else record.task
                step.number, step.call = len(self.steps), self.made_by(by, step.call)
        _time(self.steps)

    def made_by(self, task: str, call: Call) -> Call:
        if task not in self.roots and task not in self.goals:
            return call
        return replace(
            call, parts={"child": [self.goals[task]] if task in self.goals else []} | call.parts
        )

    def _starts_a_root(self, record: ev.Record) -> bool:
        return isinstance(record.event, ev.TaskStarted) and record.task in self.roots

    def _take(self, seq: int, record: ev.Record) -> None:
        event, references = record.event, [r for each in record.sealed.values() for r in each]
        gone = next((self._gone[each] for each in references if each in self._gone), "")
        payloads = {
            name: [self._plain[r] for r in each] for name, each in record.sealed.items() if not gone
        }
        # A conversation of one request has no start.
        self.tasks.setdefault(
            record.task, Task(record.task, record.agent, record.domain, "", 0, 0, [], {})
        )
        if isinstance(event, ev.TaskStarted):
            self.tasks[record.task] = event.task
            if record.task not in self.roots and not gone:
                self.goals[record.task] = payloads["goal"][0]
        elif isinstance(event, ev.TaskEnded) and record.task == self.roots[0]:
            self.ending = event.reason

        if not isinstance(event, self._sums.get(record.call, ev.Event)):
            self._within[record.call].append((event, payloads, gone))
            return
        call = _call(event, payloads, gone)
        # Each model that a call fell back to is a step of its own. So is the start of the task
        # that a conversation becomes, which has the id of one of its model calls.
        key = record.call, f"{call.kind} {call.name}" if call and call.kind == "infer" else ""
        step = self._found.get(key)
        if step is None and call:
            step = self._found[key] = Step(call, seq, record, payloads, began_ns=record.at_ns)
            took_ms = max(0, getattr(event, "took_ms", 0) - 1)  # It was rounded up.
            step.entered_ns = record.at_ns - took_ms * 10**6
        if step is None or not (call or isinstance(event, ev.Dispatched | ev.Settled)):
            return
        if call:
            step.call = replace(step.call, parts=call.parts | step.call.parts)
        if isinstance(event, ev.Inferred):
            step.rounds.append(event)
        step.ended_ns, step.gone = record.at_ns, step.gone or gone
        if not step.gone:
            _answer(step, record, payloads)
        for inner in self._within.pop(record.call, ()):
            _complete(step, *inner)


def _sums_up(event: ev.AnyEvent) -> bool:
    if isinstance(event, ev.Listed):
        return event.what in memory.TABLE
    return isinstance(event, ev.Invoked) and event.tool in memory.TOOLS


def _complete(step: Step, event: ev.AnyEvent, payloads: Payloads, gone: str) -> None:
    if isinstance(event, ev.Refused) and not gone:
        step.refusal = Refusal(event.code, json.decode(payloads["reason"][0]))
    elif isinstance(event, ev.Read) and isinstance(step.record.event, ev.Listed):
        step.reads[event.key, event.version], step.gone = payloads, step.gone or gone


def _call(event: ev.AnyEvent, payloads: Payloads, gone: str) -> Call | None:
    """What the record says of the call that caused it."""

    def kept(*names: str) -> Payloads:
        return {name: payloads[name] for name in names if name in payloads}

    def to_model(name: str, api: str) -> Call:
        return Call.to_model(name, api, payloads) if payloads else Call("infer", name)

    match event:
        case ev.Inferred() | ev.Prompted():
            return to_model(event.model, event.api)
        case ev.Refused() if event.action.startswith("relay "):
            return to_model(event.target, event.action.removeprefix("relay "))
        case ev.Refused(action="fork" | "start"):
            return Call("fork")
        case ev.Refused() if event.action in context.TABLE:
            return Call("context", event.action)
        case ev.Listed() if event.what in context.TABLE:
            return Call.of("context", event.what, **kept("asked", "value"))
        case ev.Refused() if event.action in _REFUSED:
            return Call.of(_REFUSED[event.action], event.target, **kept("args"))
        case ev.Invoked() | ev.Reserved() | ev.Held() | ev.Passed():
            appeal = {"appeal": payloads.get("appeal", [])} if payloads else {}
            return Call.of("call", event.tool, **kept("args"), **appeal)
        case ev.Repeated():
            tool = json.decode(payloads["tool"][0]) if "tool" in payloads else ""
            return Call.of("call", tool, **kept("args"))
        case ev.Read() if not event.key.endswith("*"):  # A scan is the kernel's own doing.
            return Call("read", event.key, {"asked": []})
        case ev.Listed() if _sums_up(event):
            return Call.of("read", **kept("asked"))
        case ev.Wrote():
            return Call.of(
                "write", event.key, **({} if gone else {"value": payloads.get("value", [])})
            )
        case ev.Checkpointed():
            return Call.of("checkpoint", **kept("state"))
        case ev.Restored():
            return Call("restore", event.checkpoint)
        case ev.TaskStarted():
            return Call.of("fork", **kept("goal"))
        case ev.Listed():
            return Call("list", event.what)
        case ev.Connected():
            return Call("connect", spell(event.host, event.port))
    return None


def _answer(step: Step, record: ev.Record, payloads: Payloads) -> None:
    """Of the records of one call, the last has the word."""

    def text(name: str) -> str:
        return str(json.decode(payloads[name][0]))

    event, tool = record.event, step.call.name
    step.refusal, step.cut = None, False
    match event:
        case ev.Refused() if not event.action.startswith("relay "):
            about = _ID.search(reason := text("reason"))
            step.refusal = Refusal(event.code, reason, about[0] if about else "")
            return  # A reply that broke off before it is still to be sent.
        case ev.Held():
            step.refusal = Hold(record, event).refusal()
        case ev.Invoked(failed=True) if text("result") != LEFT:
            step.refusal = ToolFailed.because(text("result"))
        case ev.Settled(outcome="not_applied") if _never_started(step, text("result")):
            step.refusal = ToolFailed.because(text("result"))
        case ev.Settled(outcome="not_applied" | "in_doubt"):
            why = why_not_applied(payloads["result"][0]) or text("result")
            step.refusal = failure(tool, record.call, event.outcome, why[:2000]).refusal()
        case ev.Invoked(failed=True) | ev.Inferred(stop="cut") | ev.Settled(outcome="released"):
            step.cut = True
        case ev.Reserved() | ev.Dispatched() | ev.Prompted():
            step.cut = True
    step.record, step.payloads = record, payloads


def _never_started(step: Step, why: str) -> bool:
    """Then the log has the very words that the caller got. A warm tool is dispatched ahead."""
    return isinstance(step.record.event, ev.Reserved) or why.startswith(
        f"{step.call.name} could not start"
    )


def _as_they_entered(steps: Iterable[Step]) -> list[Step]:
    """`steps` come in the order of the log."""
    lives: dict[str, int] = {}

    def place(step: Step) -> tuple[int, int, str]:
        found = _ID.match(id := step.record.call)
        return lives.setdefault(found[1] if found else id, len(lives)), len(id), id

    return sorted(steps, key=place)


def _time(steps: list[Step]) -> None:
    ended = sorted(steps, key=lambda step: step.ended_ns)
    for before, step in pairwise(ended):
        step.took_s = max(0, step.began_ns - before.ended_ns) / 1e9
