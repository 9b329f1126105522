"""`hkos run`: any program, confined, with the kernel as its only way out."""

import os
import re
import signal
import stat
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from hkos import lobby
from hkos.abi import runs
from hkos.abi.tasks import Task
from hkos.cli.output import complain
from hkos.cli.workspace import conclude
from hkos.home import Home
from hkos.operator import not_running
from hkos.supervisor import status
from hkos.tether import Tether
from hkos_policies.problems import ConfigError
from hkos_sandbox import run as sandbox
from hkos_sandbox.run import Job, Outcome, Probe, Refused, Tier
from hkos_sandbox.workspace import Workspace

_INHERITED = (
    "TERM COLORTERM TERM_PROGRAM NO_COLOR FORCE_COLOR CLICOLOR CLICOLOR_FORCE COLUMNS LINES "
    "LANG LANGUAGE TZ LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME"
)
_SYSTEM = re.compile(r"/(boot|dev|etc|run|usr|var|(proc|sys)(/.*)?)")


def run(options: Namespace) -> int:
    try:
        _run(options)
    except Refused as error:
        return complain(error, 1)


def _run(options: Namespace) -> NoReturn:
    sandbox.fill_gaps()
    command, given = asked(options)
    if (kernel := status.read(home := Home.find())) is None:
        raise not_running(home)
    sandbox.require(host := sandbox.examine(), unconfined=kernel.unconfined)
    folder, cwd = places(options.workspace, host)

    # From here on there is a task to end, so these wait for the program.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    tether = Tether(home, options.agent, command, str(folder) if folder else None)
    task, rules = tether.task, tether.confinement
    launcher = layers = None
    outcome = Outcome(1)
    try:
        job = plan(command, given, task, rules, host, folder, cwd)
        if folder and host.tier is Tier.FULL:
            layers = Workspace.begin(home.workspaces, task.id, folder, task.agent)
        launcher = sandbox.Launcher(job._replace(hide=hidden(home, kernel), layers=layers), tether)
        outcome = launcher.run(on_held=partial(_say, f"it is paused; see hkos resume {task.id}"))
    except sandbox.NotFound as error:
        outcome = Outcome(sandbox.NOT_FOUND, str(error))
    finally:
        if launcher is None:
            tether.close(sandbox.NOT_STARTED)
        if outcome.why:
            _say(outcome.why)
        conclude(home, task.id, layers, rules, outcome.code)
    if launcher:
        launcher.share_death(outcome.code)
    sandbox.exit_like(outcome.code)


def asked(options: Namespace) -> tuple[list[str], dict[str, str]]:
    """The command, and the variables that it is to be given."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ConfigError("name a program, as in: hkos run --as AGENT -- python agent.py")
    return command, dict(map(_variable, options.env))


def plan(
    command: list[str],
    given: dict[str, str],
    task: Task,
    rules: runs.Confinement,
    host: Probe,
    folder: Path | None,
    cwd: Path,
) -> Job:
    """It hides nothing yet, and has no layers."""
    env = _environment(task, rules.env, given, networked=host.tier is Tier.FULL)
    changeable = [Path(path).resolve() for path in filter(None, (folder, *rules.write))]
    program = sandbox.Program(command, cwd, changeable, os.environ)
    _warn(host, folder, cwd)
    return Job(task.agent, program, rules, host, cwd, env, [], folder, None, task.deadline_ns)


def places(named: Path | None, host: Probe) -> tuple[Path | None, Path]:
    """The workspace, if there is to be one, and the folder in which the program starts."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise Refused("the current folder has been removed; change to one that exists") from None
    if named is None:
        return (None if _not_by_default(here) else here), here
    if host.tier is not Tier.FULL:
        raise Refused(
            f"--workspace needs the full sandbox, and {host.why}. To fix that, {host.fix}"
        )
    if not named.is_dir():
        raise Refused(f"the workspace {named} is not a folder; create it, or name another")
    if why := _too_wide(folder := named.resolve()):
        raise Refused(f"{folder} cannot be a workspace, since it {why}; name a project's folder")
    return folder, here if here.is_relative_to(folder) else folder


def _not_by_default(folder: Path) -> str:
    dotted = (each for each in (folder, *folder.parents) if each.name.startswith("."))
    if any(sandbox.is_home(each.parent) for each in dotted):
        return "is among a home's hidden folders, where secrets are kept"
    return _too_wide(folder)


def _too_wide(folder: Path) -> str:
    if sandbox.is_home(folder):
        return "is or holds a home folder"
    if folder.stat().st_mode & stat.S_ISVTX:
        return "is shared by all users"
    return "is the system's" if _SYSTEM.fullmatch(str(folder)) else ""


def _warn(host: Probe, folder: Path | None, cwd: Path) -> None:
    if host.tier is Tier.NONE:
        _say(f"NOT CONFINED, since {host.why}. Only agents on the HKOS SDK reach the kernel")
        return
    if host.tier is Tier.NO_NAMESPACES:
        _say(
            "this host has no full sandbox, so the workspace is read-only and only agents on the"
            " HKOS SDK reach the kernel; see hkos doctor"
        )
    if folder is None:
        why = _not_by_default(cwd)
        _say(f"there is no workspace, since {cwd} {why}; name one with --workspace")


def hidden(home: Home, kernel: status.Status | None) -> list[Path]:
    """Those that may not exist are listed only if they do, so that grants around them can work."""
    published = (kernel.home, kernel.config, *kernel.hidden) if kernel else ()
    certain = [home.root, home.doors, *map(Path, filter(None, published))]
    others = (home.workspaces, lobby.base(), lobby.BASE, lobby.own().root)
    return certain + [path for path in others if os.access(path, os.F_OK)]


def _variable(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not name:
        raise ConfigError(f"--env {word}: give NAME, or NAME=VALUE")
    if not equals and name not in os.environ:
        raise ConfigError(f"--env {name}: you have no such variable; give {name}=VALUE")
    return name, value if equals else os.environ[name]


def _environment(
    task: Task, policy: dict[str, str], given: dict[str, str], *, networked: bool
) -> dict[str, str]:
    url = f"http://{runs.HOST}:{runs.PORTS['http']}"
    hosts = [held.resource for held in task.capabilities if held.right == "connect"]
    doors = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": runs.PLACEHOLDER_KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": runs.PLACEHOLDER_KEY,
        "HKOS_MCP_URL": f"{url}/mcp",
        **runs.proxy_variables(hosts),
    }
    reserved = {*doors, "HKOS_TASK", runs.SDK_PORT_VARIABLE, runs.SDK_LINE_VARIABLE}
    for source, names in ((f"env in [agents.{task.agent}]", policy), ("--env", given)):
        if clash := ", ".join(sorted(reserved & names.keys())):
            raise ConfigError(f"{source} sets {clash}, which hkos run sets itself; leave it out")
    inherited = {name: os.environ[name] for name in _INHERITED.split() if name in os.environ}
    return inherited | policy | given | (doors if networked else {}) | {"HKOS_TASK": task.id}


def _say(sentence: str) -> None:
    with suppress(OSError):
        complain(sentence, 0)
