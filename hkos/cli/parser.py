"""Every command and its options."""

from argparse import (
    REMAINDER,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
)
from functools import partial
from pathlib import Path

from msgspec import json

from hkos.cli.options import benchmarks, incidents, keeping, memory, reading
from hkos.cli.options.common import Commands, command


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Namespace | object) -> None:
        from importlib.metadata import version

        print(f"hkos {version('hkos-kernel')}")
        parser.exit()


def _note(text: str) -> bytes:
    return json.encode(text.encode(errors="replace").decode())


def _json(text: str) -> bytes:
    try:
        return json.encode(json.decode(text))
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{error}; quote it for the shell, as '{{\"id\": 7}}'") from None


def _choices_of_a_review(review: ArgumentParser) -> None:
    for flag, help in (
        ("--exclude", "leave this file or folder waiting"),
        ("--allow", "accept what is refused at this path"),
    ):
        review.add_argument(flag, action="append", default=[], metavar="PATH", help=help)
    review.add_argument("--skip-refused", action="store_true", help="leave what is refused waiting")
    review.add_argument(
        "--keep-both", action="store_true", help="in a conflict, put the run's version beside yours"
    )


def build() -> ArgumentParser:
    parser = ArgumentParser(
        prog="hkos",
        description="A hybrid-kernel runtime for LLM agents. State lives in $HKOS_HOME.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    top = parser.add_subparsers(metavar="COMMAND", required=True)

    def group(name: str, help: str) -> Commands:
        inner = top.add_parser(name, help=help, description=help)
        return inner.add_subparsers(metavar="COMMAND", required=True)

    command(top, "init", "configuration:init", "write a commented hkos.toml", config=True)
    command(
        top, "doctor", "doctor:doctor", "check this host, and name fixes", json=True, config=True
    )
    command(top, "pull", "configuration:pull", "download the embedded engine's models", config=True)
    demo = command(top, "demo", "demo:demo", "run support agents on the embedded model")
    demo.add_argument("--model", help="a hub model, folder or GGUF file, in place of the default")
    demo.add_argument("--folder", type=Path, help="where to keep its files; default: a new one")

    up = command(top, "up", "lifecycle:up", "start the kernel", config=True)
    up.add_argument("--mode", choices=("hybrid", "macro", "micro"), default="hybrid")
    up.add_argument("--detach", action="store_true", help="return once the kernel serves")
    for runner in (up, demo):
        runner.add_argument(
            "--unconfined", action="store_true", help="go on if this host has no sandbox"
        )
    reload = command(top, "reload", "reload:reload", "swap the policy, and keep what was spent")
    reload.add_argument("--config", type=Path, metavar="FILE", help="default: the one in force")
    command(top, "down", "lifecycle:down", "stop the kernel")
    command(
        top, "status", "lifecycle:status", "show the kernel's processes and addresses", json=True
    )

    run = command(top, "run", "run:run", "run a program confined, as an agent of the policy")
    run.add_argument("--as", dest="agent", metavar="AGENT", required=True)
    run.add_argument(
        "--workspace", type=Path, metavar="DIR", help="copy-on-write; default: this folder"
    )
    run.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable, or pass on your own; none is inherited",
    )
    run.add_argument("command", nargs=REMAINDER, metavar="-- COMMAND...")
    workspace = group("workspace", "review what runs changed")
    command(workspace, "list", "workspace:show", "list the changes that wait", json=True)
    for name, help in (
        ("diff", "show a run's changes"),
        ("apply", "make a run's changes in its workspace"),
        ("discard", "drop a run's changes"),
    ):
        review = command(workspace, name, f"workspace:{name}", help, json=name == "diff")
        review.add_argument("task", help="from hkos workspace list")
        if name != "discard":
            _choices_of_a_review(review)
    host = group("host", "print the files that set up a shared host")
    unit = command(host, "systemd", "hosting:systemd", "print a systemd unit for this installation")
    unit.add_argument("--user", default="hkos", help="the kernel's unix user; default: hkos")
    command(host, "apparmor", "hosting:apparmor", "print the profile that Ubuntu 24.04 needs")

    key = group("key", "make, list and revoke agents' keys")
    command(key, "create", "keys:create", "make a key, and print it once").add_argument("agent")
    command(key, "list", "keys:show", "list live keys", json=True)
    command(key, "revoke", "keys:revoke", "revoke a key, and end its tasks").add_argument(
        "key", help="its id, or the key itself"
    )

    ps = command(top, "ps", "tasks:ps", "list live tasks, or one task's capabilities", json=True)
    ps.add_argument("task", nargs="?")
    revoke = command(
        top, "revoke", "control:revoke", "revoke a capability or a task, and all under it"
    )
    revoke.add_argument("id", help="from hkos ps")
    for name, help in (
        ("pause", "hold a task's calls, and stop its children and its processes"),
        ("resume", "let a paused task go on"),
        ("kill", "end a task, its children and its processes"),
    ):
        command(top, name, f"control:{name}", help).add_argument("task", help="from hkos ps")
    budget = command(top, "budget", "budgets:budget", "show what is spent and left", json=True)
    grant = command(
        budget.add_subparsers(metavar="COMMAND"), "grant", "budgets:grant", "add to a budget"
    )
    grant.add_argument("level", help="host, or the name of a domain, an agent or a live task")
    grant.add_argument("amount")
    grant.add_argument("--tokens", action="store_true", help="tokens, in place of risk")

    held = command(top, "approvals", "approvals:show", "show the calls that are held", json=True)
    held.add_argument("id", nargs="?", help="only this one")
    approve = command(top, "approve", "approvals:approve", "let a held call run, once")
    approve.add_argument("--grant", action="store_true", help="top up each budget that is short")
    deny = command(top, "deny", "rulings:deny", "refuse a held call")
    for ruling in (approve, deny):
        ruling.add_argument("id", help="from hkos approvals")
    for noted in (grant, approve, deny):
        noted.add_argument("--note", type=_note, default="", metavar="TEXT", help="for the log")
    command(top, "effects", "effects:show", "show the effects that are in doubt", json=True)
    resolve = command(top, "resolve", "rulings:resolve", "settle an effect that is in doubt")
    resolve.add_argument("id", help="from hkos effects")
    outcome = resolve.add_mutually_exclusive_group(required=True)
    outcome.add_argument("--applied", action="store_true", help="it happened, and stays charged")
    outcome.add_argument("--not-applied", action="store_true", help="it did not, and is refunded")
    resolve.add_argument("--result", type=_json, metavar="JSON", help="what a repeat is told")

    mcp = command(top, "mcp", "mcp:bridge", "serve /mcp on stdio, with the key in $HKOS_KEY")
    mcp.add_argument("--url", help="the kernel's; default: that of the one in $HKOS_HOME")
    tools = command(top, "tools", "tools:show", "list suspended MCP tools", json=True)
    verbs = tools.add_subparsers(metavar="COMMAND")
    accept = command(verbs, "accept", "tools:accept", "serve a changed tool, as it was last shown")
    accept.add_argument("name")
    accept.add_argument("--digest", help="the version; default: the one that hkos tools showed")

    policy = group("policy", "work with the configuration")
    check = command(
        policy, "check", "configuration:check", "validate a file", json=True, config=True
    )
    check.add_argument("file", nargs="?", type=Path)
    explain = command(
        policy, "explain", "explain:explain", "show the steps to a verdict", json=True, config=True
    )
    explain.add_argument("subject", metavar="AGENT|RECORD", help="a record is a number or call id")
    explain.add_argument("tool", nargs="?", metavar="TOOL")
    explain.add_argument("args", nargs="?", default="{}", metavar="ARGS_JSON")
    learn = command(
        policy, "learn", "learn:learn", "draft least privilege from the log", config=True
    )
    learn.add_argument("--agent", help="narrow only this one")
    packs = command(
        policy, "packs", "packs:show", "list ready-made rules, or print some", json=True
    )
    packs.add_argument("name", nargs="?")

    memory.declare(partial(command, group("memory", "search, export and erase memory")))
    audit = group("audit", "read, question and look after the log")
    for part in (reading, incidents, keeping):
        part.declare(partial(command, audit))
    benchmarks.declare(partial(command, group("bench", "measure HKOS on this host")))
    return parser
