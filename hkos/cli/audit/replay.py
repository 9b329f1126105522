"""`hkos audit replay`."""

import sys
from argparse import Namespace

from msgspec import to_builtins

from hkos.cli.audit.asking import ask_one
from hkos.cli.output import clock, json_text, number, print_fields, print_json
from hkos.cli.parser import build
from hkos.reader.queries.replaying import Replay
from hkos_userland.forensics.replay.calls import Untold
from hkos_userland.forensics.replay.findings import Subject, Verdict

MAX_ARGS_CHARS = 300

UNTOLD = {
    Untold.ERASED: "payloads erased",
    Untold.OUTSIDE: "depending on what is retired, or outside the bundle",
    Untold.NO_VERDICT: "no verdict of policy, such as bad input or an outage",
    Untold.UNRECORDED: "depending on what no record holds, such as tokens reserved in flight",
}


def replay(options: Namespace) -> int:
    options = _with_trailing_options(options)
    if options.command:
        from hkos.cli.audit.rerun import rerun

        return rerun(options)
    found = ask_one(options, Replay(options.task.split(",") if options.task else []))
    if options.json:
        print_json({"divergences": len(found.differences), **to_builtins(found)})
        return 1 if found.differences else 0
    for each in found.differences:
        fields = [("recorded", told(each.recorded)), ("replayed", told(each.replayed))]
        print_call(each, [*fields, ("differs in", ", ".join(each.differs_in))])
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(found.agreed.items()))
    agreed = calls(sum(found.agreed.values()))
    print(f"{agreed} decided again as recorded{verdicts and f' ({verdicts})'}.")
    print_undecided(found.undecided)
    print(f"{calls(len(found.differences))} DIFFER." if found.differences else "No call differs.")
    return 1 if found.differences else 0


def _with_trailing_options(options: Namespace) -> Namespace:
    """The parser takes all that follows TASK for the command, even in `TASK --json`."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    at = len(words) - len(options.command) - 1
    if not (options.command and at + 1 < end and words[at + 1].startswith("-")):
        return options
    return build().parse_args([*words[:at], *words[at + 1 : end], words[at], *words[end:]])


def print_call(call: Subject, fields: list[tuple[str, str]]) -> None:
    args = "" if call.args is None else json_text(call.args)
    if len(args) > MAX_ARGS_CHARS:
        args = f"{args[:MAX_ARGS_CHARS]}… (--json has all)"
    title = f"Record {call.record}, {clock(call.at_ns)}, {call.agent} {call.task}"
    print_fields(title, [(call.action, f"{call.target} {args}".strip()), *fields])
    print()


def print_undecided(undecided: dict[Untold, int]) -> None:
    for why, count in undecided.items():
        print(f"{calls(count)} not decided again: {UNTOLD[why]}.")


def told(verdict: Verdict) -> str:
    price = f" at a price of {number(verdict.price)}" if verdict.price else ""
    return f"{verdict.verdict.upper()}{price}: {verdict.reason}"


def calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"
