"""`hkos audit why`. Agents' text is quoted, so that it cannot pass for the kernel's own words."""

import re
import textwrap
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable

from hkos.cli.audit.asking import ask_one
from hkos.cli.output import clock, inert, json_text, number, print_fields, print_json, user
from hkos.cli.rules import rule_fields
from hkos.reader.queries.causes import Why
from hkos_userland.forensics.causes.graph import SOURCES, Authority, Graph, Step, Trail
from hkos_userland.forensics.causes.wording import title

QUOTED_CHARS, WRAP_CHARS = 44, 92
MAX_RIVALS, MAX_OTHERS = 3, 12
SIGNS = {"recorded": "=", "inferred": "~"}
LEGEND = "= is a recorded fact. ~ is inferred, by finding the same text on both sides."

_PLAIN = re.compile(r"[\w.\[\]-]+")

Steps = dict[str, Step]


def why(options: Namespace) -> None:
    graph = ask_one(options, Why(options.record, options.forward))
    (print_json if options.json else show)(graph)


def show(graph: Graph) -> None:
    steps = {step.id: step for step in graph.steps}
    subject = steps[graph.subject]
    print(inert(f"Record {subject.id}: {title(subject)} {_quote(subject.text, 200)}"))
    who = f"by {subject.agent} in task {subject.task}" if subject.task else ""
    print(inert("  " + ", ".join(filter(None, (_fate(subject), who, clock(subject.at_ns))))))
    (_consequences if graph.forward else _causes)(graph, steps)
    for note in graph.notes:
        print(f"\nNote: {inert(note)}")


def _causes(graph: Graph, steps: Steps) -> None:
    ways: dict[tuple[str, ...], list[Trail]] = defaultdict(list)
    for trail in graph.trails:
        ways[tuple(hop.link.cause for hop in trail.hops)].append(trail)
    for trails in ways.values():
        _way(trails, steps)
    shown = {graph.subject}.union(*ways)
    if others := {link.cause: link for link in graph.links if link.cause not in shown}:
        print("\nAlso behind it, though no value was traced there:" if ways else "\nBehind it:")
        nearest = [steps[id] for id in reversed(steps) if id in others]
        _rows(_row(SIGNS[others[step.id].basis], step) for step in nearest[:MAX_OTHERS])
        if len(nearest) > MAX_OTHERS:
            print(f"  and {len(nearest) - MAX_OTHERS} more; see --json")
    if graph.authority:
        _authority(graph.authority, steps[graph.subject])
    if graph.links:
        print(f"\n{LEGEND}")


def _way(trails: list[Trail], steps: Steps) -> None:
    """Of values that all came by the same steps."""
    hops = trails[0].hops
    end = steps[hops[-1].link.cause if hops else trails[0].step]
    values = " and ".join(map(_argument, trails))
    print("\n" + inert(f"{values} came from {_source(end, trails[0].dark)}"))
    _rows(_row(SIGNS[hop.link.basis], steps[hop.link.cause], hop is hops[-1]) for hop in hops)
    # A short source is shown whole, and of a long one the text around each value.
    whole = not end.text.endswith("…")
    for text in dict.fromkeys(end.text if whole else t.hops[-1].excerpt for t in trails if hops):
        for line in textwrap.wrap(inert(_quote(text, len(text))), WRAP_CHARS):
            print(f"     | {line}")
    for trail in trails:
        if rivals := [*dict.fromkeys(id for hop in trail.hops for id in hop.also)]:
            named = [f"{id} ({title(steps[id])})" for id in rivals[:MAX_RIVALS]]
            more = ", …" * (len(rivals) > MAX_RIVALS)
            print(inert(f"  {_argument(trail)} is also in {', '.join(named)}{more}"))


def _source(step: Step, dark: bool) -> str:
    where = f" (record {step.id})" if step.seq else ""
    if dark:
        return f"the {title(step)}{where}, and what came before that cannot be searched"
    if step.kind in SOURCES:
        return f"the {title(step)}{where}"
    if step.kind == "reply":
        return f"the model itself{where}: it is nowhere in the prompt"
    return f"the program{where}: none of its inputs has it"


def _authority(right: Authority, subject: Step) -> None:
    fields: list[tuple[str, str]] = []
    for grant in right.grants:
        launched = "" if grant.uid is None else f", run by {user(grant.uid)}"
        lost = f"; REVOKED by record {grant.revoked}" if grant.revoked else ""
        held = f"{grant.capability} to {json_text(grant.resource)} (record {grant.seq}{launched})"
        fields.append(("narrowed from" if fields else "capability", held + lost))
    if right.grants:
        fields.append(("granted by", f"[agents.{subject.agent}], to key {right.key}"))
    elif right.explanation or not right.refusal:
        unknown = f"those of [agents.{subject.agent}]; the task's start is not on record"
        fields.append(("capability", "NONE" if right.key else unknown))
    heading = f"REFUSED: {right.refusal}" if right.refusal else "Its right"
    if found := right.explanation:
        heading = f"{found.verdict.upper()}: {found.reason}"
        fields += [] if subject.gone else rule_fields(found.steps)
        for origin in found.origins:
            trust = "trusted" if origin.trusted else "NOT TRUSTED"
            source = "the policy's known" if origin.source == "policy" else origin.source
            name = f" {json_text(origin.name)}" if origin.name else ""
            fields.append(("target", f"{origin.argument} was {trust}, as from {source}{name}"))
    if right.policy:
        fields.append(("policy", f"as loaded in record {right.policy}"))
    for ruling in right.rulings:
        word, note = "approved" if ruling.approved else "DENIED", ruling.note
        when = f"at {clock(ruling.at_ns)} (record {ruling.seq})"
        said = f": {json_text(note)}" if note else ""
        fields.append(("approver", f"{word} by {user(ruling.uid)} {when}{said}"))
    if not right.rulings and subject.kind in ("effect", "hold"):
        fields.append(("approver", "none"))
    print()
    print_fields(heading, fields)


def _consequences(graph: Graph, steps: Steps) -> None:
    touched = [step for step in graph.steps if step.touch]
    if not touched:
        print("\nIt touched nothing else.")
        return
    copies = defaultdict(list)
    for trail in graph.trails:
        copies[trail.step].append(_argument(trail))
    print()
    _rows(
        (
            "COPIED" if step.touch == "copied" else "exposed",
            step.id,
            f"{step.agent} {step.task}",
            title(step),
            "; ".join(filter(None, (_fate(step), ", ".join(copies[step.id])))),
        )
        for step in touched
    )
    effects, tasks = sum(s.kind == "effect" for s in touched), len({s.task for s in touched})
    print(f"\nIt reached {_count(tasks, 'task')} and {_count(effects, 'effect')}.", end=" ")
    print(f"Risk spent: {number(graph.risk)}, of which {number(graph.copied_risk)} on copies.")
    print("COPIED holds a value from it, as inferred by matching text. Exposed only came after it.")


def _row(sign: str, step: Step, last: bool = False) -> tuple[str, ...]:
    text = "" if last else _quote(step.text, QUOTED_CHARS)
    return sign, step.id if step.seq else "?", step.agent, title(step), text


def _rows(rows: Iterable[tuple[str, ...]]) -> None:
    cells = [[*map(inert, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip())


def _fate(step: Step) -> str:
    priced = f" at risk {number(step.risk)}" if step.kind in ("effect", "hold") else ""
    return step.outcome.replace("_", " ") + priced


def _quote(text: str, most: int) -> str:
    """JSON is plainly data already, and quoting it would only fill it with backslashes."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    return text if text[:1] in ("{", "[", "") else json_text(text)


def _argument(trail: Trail) -> str:
    value = trail.value
    if isinstance(value, str) and len(value) > QUOTED_CHARS:
        value = value[: QUOTED_CHARS - 1] + "…"
    name = trail.argument if _PLAIN.fullmatch(trail.argument) else json_text(trail.argument)
    return f"{name} {json_text(value)}" if trail.whole else f"{json_text(value)} in {name}"


def _count(many: int, noun: str) -> str:
    return f"{many} {noun}{'s' * (many != 1)}"
