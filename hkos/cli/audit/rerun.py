"""`hkos audit replay TASK -- COMMAND`: a program, confined, answered from the log.

This process is the gate. A child is the launcher, which takes the terminal and has no threads.
"""

import asyncio
import os
import signal
import socket
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec import convert, json, msgpack
from msgspec.structs import replace

from hkos.abi.errors import KernelError
from hkos.abi.runs import Confinement
from hkos.abi.tasks import Task
from hkos.cli import run
from hkos.cli.audit import divergence
from hkos.cli.audit.asking import ask_one
from hkos.cli.output import complain
from hkos.home import Home
from hkos.reader.queries.rerun import Recorded
from hkos.rerun.player import Player
from hkos.rerun.stage import KEY, Stage
from hkos.rerun.tape import Tape
from hkos.supervisor import doors, status
from hkos.tether import Tether
from hkos_policies import policy
from hkos_policies.problems import ConfigError
from hkos_policies.schema import Agent, Config, Domain
from hkos_sandbox import run as sandbox
from hkos_sandbox.run import Job, Outcome, Refused, Tier
from hkos_sandbox.workspace import Workspace, store

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Tether(Tether):
    """There is no core to start or end the task."""

    def __init__(self, home: Home, task: Task) -> None:
        self._home, self._key, self.task, self._goal = home, KEY, task, ""
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def close(self, reason: str) -> None:
        self.confirm("ended")
        self._link.close()


def rerun(options: Namespace) -> int:
    try:
        return _rerun(options)
    except Refused as error:
        return complain(error, 2 if isinstance(error, sandbox.NotFound) else 1)


def _rerun(options: Namespace) -> int:
    sandbox.fill_gaps()
    command, given = run.asked(options)
    if command[0].startswith("-"):
        raise ConfigError(f"{command[0]} is no program; put options before the --")
    found = ask_one(options, Recorded(roots := options.tasks))
    tape = Tape(roots, found.records, found.plain, found.gone)
    task = replace(tape.tasks[roots[0]], deadline_ns=None)
    sandbox.require(host := sandbox.examine(), unconfined=False)
    # A bundle is another host's word, and has no say in what a program may read on this one.
    rules = _confinement(None if options.bundle else found.confinement)
    job = run.plan(command, given, task, rules, host, *run.places(options.workspace, host))

    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
    with tempfile.TemporaryDirectory(prefix="hkos-rerun-") as folder:
        home = Home(Path(folder))
        try:
            job = _throwaway(job, home)._replace(hide=[home.root, *_hidden(options.bundle)])
            player, outcome = _perform(job, home, tape, quietly=options.json)
        finally:
            for copy in Workspace.waiting(home.workspaces):
                store.dispose(copy.close("discarded"), lambda *_: True)
    if outcome.why and not player.halted.is_set():
        raise KernelError(f"the rerun did not finish: {outcome.why}")
    return divergence.report(player, outcome, as_json=options.json)


def _confinement(recorded: dict[str, object] | None) -> Confinement:
    usual = Config(domains={"default": Domain()}, agents={"any": Agent()})
    rules = convert(recorded or policy.build(usual).agents["any"].confinement, Confinement)
    read, write = ([*filter(os.path.exists, paths)] for paths in (rules.read, rules.write))
    return replace(rules, read=read, write=write)


def _throwaway(job: Job, home: Home) -> Job:
    """Whatever the program may change is a copy, or else is read-only."""
    rules = job.confinement
    job = job._replace(confinement=replace(rules, read=rules.read + rules.write, write=[]))
    if job.host.tier is not Tier.FULL:
        return job
    folders = [job.folder] if job.folder else []
    for grant in sorted(Path(path).resolve() for path in rules.write):
        if grant.is_dir() and not any(
            f in (grant, *grant.parents) or grant in f.parents for f in folders
        ):
            folders.append(grant)
    copies = [Workspace.begin(home.workspaces, f"t-{n}", f, "") for n, f in enumerate(folders)]
    return job._replace(layers=copies.pop(0) if job.folder else None, drafts=copies)


def _hidden(bundle: Path | None) -> list[Path]:
    """What `hkos run` would hide, whether the kernel is up or not, and the answers."""
    home, kernel = Home.find(), None
    with suppress(OSError, ValueError):
        published = (home.doors if home.guest else home.run) / "status.json"
        kernel = json.decode(published.read_bytes(), type=status.Status)
    paths = [*run.hidden(home, kernel), *([bundle] if bundle and bundle.is_file() else [])]
    return [path.absolute() for path in paths if os.access(path, os.F_OK)]


def _perform(job: Job, home: Home, tape: Tape, *, quietly: bool) -> tuple[Player, Outcome]:
    home.doors.mkdir(parents=True)
    launchers = doors.listen(home.runs_socket, socket.SOCK_SEQPACKET)
    hear, tell = os.pipe()
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        launchers.close()  # or the run would outlive a gate that was killed
        if quietly:
            os.dup2(2, 1)
        _launch(job, _Tether(home, tape.tasks[tape.roots[0]]), tell)
    os.close(tell)
    with launchers:
        player, interrupted = asyncio.run(_serve(tape, launchers, child))
    os.waitpid(child, 0)
    if interrupted:
        raise KeyboardInterrupt
    os.set_blocking(hear, False)
    with suppress(OSError, ValueError):
        return player, msgpack.decode(os.read(hear, 1 << 16), type=Outcome)
    return player, Outcome(1, "its launcher was killed")


def _launch(job: Job, tether: Tether, tell: int) -> NoReturn:
    try:
        try:
            outcome = sandbox.Launcher(job, tether).run(on_held=lambda: None)
        except (Refused, OSError) as error:
            outcome = Outcome.of(error)
        os.write(tell, msgpack.encode(outcome))
    finally:
        os._exit(0)


async def _serve(tape: Tape, launchers: socket.socket, child: int) -> tuple[Player, bool]:
    """Until the launcher has gone. Also says whether a signal cut the rerun short."""
    loop, player = asyncio.get_running_loop(), Player(tape)
    gone, interrupted = asyncio.Event(), asyncio.Event()
    loop.add_reader(os.pidfd_open(child), gone.set)
    for number in _ENDING:
        loop.add_signal_handler(number, interrupted.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
    await (stage := Stage(player)).open(launchers)
    ends = [asyncio.create_task(each.wait()) for each in (gone, interrupted, player.halted)]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    if not gone.is_set():
        await stage.kill()
    await gone.wait()
    return player, interrupted.is_set()
