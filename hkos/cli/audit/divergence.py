"""What a rerun found, for a person or as JSON."""

import difflib
from collections.abc import Iterator, Sequence

from msgspec import json

from hkos.abi import records as ev
from hkos.cli.output import inert, print_fields, print_json
from hkos.rerun.player import Divergence, Player
from hkos.rerun.steps import Call, Step
from hkos.rerun.tape import Tape
from hkos_sandbox.run import Outcome

MAX_DIFF_LINES, MAX_LINE_CHARS = 24, 160
MAX_COMPARED_LINES = 1000

_VERBS = {"infer": "model", "call": "tool"}


def report(player: Player, outcome: Outcome, *, as_json: bool) -> int:
    tape, found = player.tape, player.divergence()
    notes = list(_notes(tape, found, outcome))
    if as_json:
        counts = {"tasks": tape.roots, "steps": len(tape.steps), "answered": player.answered}
        erased = [step.number for step in tape.steps if step.gone]
        print_json(
            counts | {"erased": erased, "divergence": found and _data(found), "notes": notes}
        )
        return 1 if found else 0
    if found is None:
        print(
            f"No divergence: the program made all {len(tape.steps)} recorded calls, and no other."
        )
    else:
        fields = [("recorded", _recorded(found.recorded)), ("came", _came(found))]
        print_fields(_headline(found, len(tape.steps)), fields)
        for line in _diff(found):
            print(f"  {inert(line)}")
    for note in notes:
        print("note:", inert(note))
    return 1 if found else 0


def _headline(found: Divergence, steps: int) -> str:
    if found.recorded is None:
        return f"The program went on after the last of the {steps} recorded calls."
    step = found.recorded
    place = f"step {step.number} of {steps}" if step.number else "the task's start or a listing"
    where = f"{place} (record {step.seq})"
    if found.kind == "erased":
        return f"The rerun cannot pass {where}, whose content is {step.gone.strip('()')}."
    if found.kind == "stopped":
        return f"The program stopped early, before {where}."
    return f"The program diverged at {where}."


def _recorded(step: Step | None) -> str:
    return f"{_brief(step.call)} {step.gone}".rstrip() if step else "nothing more"


def _came(found: Divergence) -> str:
    later = f", which is step {found.later.number}" if found.later else ""
    return _brief(found.came) + later if found.came else "nothing more"


def _brief(call: Call) -> str:
    words = [_VERBS.get(call.kind, call.kind), call.name]
    if prompt := call.parts.get("prompt"):
        words.append(f"with {len(prompt)} message{'s' * (len(prompt) > 1)}")
    shown = ("args", "value", "state", "goal", "asked", "refused")
    words += [_cut(each.decode()) for name in shown for each in call.parts.get(name, ())]
    words += [f"in the child {_cut(goal.decode())}" for goal in call.parts.get("child", ())]
    return " ".join(filter(None, words))


def _notes(tape: Tape, found: Divergence | None, outcome: Outcome) -> Iterator[str]:
    if erased := sum(bool(step.gone) for step in tape.steps):
        yield f"the content of {erased} of the {len(tape.steps)} steps is erased or missing"
    reached = (s.call.name for s in tape.asides if isinstance(s.record.event, ev.Connected))
    if hosts := ", ".join(sorted(set(reached))):
        yield f"the task reached {hosts}; what passed is not in the log, so the rerun refuses it"
    confined, ending = tape.tasks[tape.roots[0]].confined, outcome.for_the_log()
    if found and found.kind == "longer":
        yield f"the recorded task ended: {tape.ending or 'the log does not say how'}"
    elif not outcome.why and (ending != tape.ending if confined else outcome.code):
        yield ending + (f"; as recorded, {tape.ending}" if confined and tape.ending else "")
    if found and found.came and found.kind != "erased" and not confined:
        yield "a program with a key may have had several tasks; name them all, as TASK,TASK"


def _data(found: Divergence) -> dict[str, object]:
    def call(each: Call) -> dict[str, object]:
        parts = {name: [*map(json.decode, texts)] for name, texts in each.parts.items() if texts}
        values = {name: v if name == "prompt" else v[0] for name, v in parts.items()}
        return {"kind": each.kind, "name": each.name, **values}

    step = found.recorded
    return {
        "kind": found.kind,
        "step": step and step.number,
        "record": step and step.seq,
        "recorded": step and call(step.call),
        "came": found.came and call(found.came),
        "diff": _diff(found),
    }


def _diff(found: Divergence) -> list[str]:
    """Of two calls to one thing, a line for each value in which they differ."""
    if not (found.recorded and found.came):
        return []
    old, new, lines = found.recorded.call, found.came, list[str]()
    if (old.kind, old.name) != (new.kind, new.name):
        return []
    for name in (name for name in old.parts if name in new.parts):
        before, after = (list(_lines(name, call.parts[name])) for call in (old, new))
        same = _alike(before, after)
        before, after = (each[same : same + MAX_COMPARED_LINES] for each in (before, after))
        for change, a, b, c, d in difflib.SequenceMatcher(None, before, after).get_opcodes():
            if change != "equal":
                lines += _changed(before[a:b], after[c:d])
    more = len(lines) - MAX_DIFF_LINES
    return [*lines[:MAX_DIFF_LINES], "and more"] if more > 0 else lines


def _lines(name: str, texts: list[bytes]) -> Iterator[tuple[str, str]]:
    """Each value with its path, and a long text line by line."""
    values = [*map(json.decode, texts)]
    ahead = [(name, values if name == "prompt" else values[0])] if values else []
    while ahead:
        path, value = ahead.pop()
        if value and isinstance(value, dict):
            ahead += reversed([(f"{path}.{key}", each) for key, each in value.items()])
        elif value and isinstance(value, list):
            ahead += reversed([(f"{path}[{n}]", each) for n, each in enumerate(value)])
        else:
            pieces = (
                value.splitlines(keepends=True) if value and isinstance(value, str) else [value]
            )
            yield from ((path, json.encode(piece).decode()) for piece in pieces)


def _changed(before: list[tuple[str, str]], after: list[tuple[str, str]]) -> Iterator[str]:
    for sign, lines, others in (("-", before, after), ("+", after, before)):
        for n, (path, text) in enumerate(lines):
            # A long line is shown from just before the place at which it differs.
            same = _alike(text, others[n][1]) if n < len(others) else 0
            start = same - 40 if same > MAX_LINE_CHARS // 2 else 0
            yield f"{sign} {_cut(path)}: {'…' * bool(start)}{_cut(text[start:])}"


def _alike(one: Sequence[object], other: Sequence[object]) -> int:
    """How much of a beginning they share."""
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _cut(text: str) -> str:
    return text if len(text) <= MAX_LINE_CHARS else text[: MAX_LINE_CHARS - 1] + "…"
