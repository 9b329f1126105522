"""`hkos audit replay`."""

import sys
from argparse import Namespace

from msgspec import to_builtins

from hkos.cli.audit.asking import ask_one
from hkos.cli.output import clock, json_text, number, print_fields, print_json
from hkos.cli.parser import build
from hkos.reader.queries.replaying import Replay
from hkos_policies.problems import ConfigError
from hkos_userland.forensics.replay.calls import Untold
from hkos_userland.forensics.replay.findings import Subject, Verdict

MAX_ARGS_CHARS = 300
RERUN = "as in: hkos audit replay TASK -- python agent.py"

UNTOLD = {
    Untold.ERASED: "payloads erased",
    Untold.OUTSIDE: "depending on what is retired, or outside the bundle",
    Untold.NO_VERDICT: "no verdict of policy, such as bad input or an outage",
    Untold.UNRECORDED: "depending on what no record holds, such as tokens reserved in flight",
}


def replay(_: Namespace) -> int:
    options = _as_typed(sys.argv[1:])
    if options.command:
        from hkos.cli.audit.rerun import rerun

        return rerun(options)
    found = ask_one(options, Replay(options.tasks or []))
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


def _as_typed(words: list[str]) -> Namespace:
    """The parser takes all that follows TASK for the command, even in `TASK --json`."""
    end = words.index("--") if "--" in words else len(words)
    options = build().parse_args(own := words[:end])
    if trailing := options.command:
        *leading, task = own[: -len(trailing)]
        tasks, options = options.tasks, build().parse_args([*leading, *trailing, task])
        if options.command or options.tasks != tasks:
            raise ConfigError(f"put commas between tasks, and -- before a program, {RERUN}")
    options.command = words[end + 1 :]
    reruns = "--" in words or options.workspace or options.env
    if reruns and not (options.tasks and options.command):
        raise ConfigError(f"a rerun needs a task and a program, {RERUN}")
    return options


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
