"""`hkos up`, `down` and `status`."""

import os
import signal
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import to_builtins
from msgspec.structs import replace

from hkos import lobby
from hkos.abi.errors import Denied, Unavailable
from hkos.cli.output import inert, observe_banner, print_json, print_table
from hkos.home import Home
from hkos.operator import inside, not_running
from hkos.supervisor import status as published
from hkos.supervisor import upkeep
from hkos_fastpath.tools.mcp import health

if TYPE_CHECKING:
    from hkos.supervisor.run import Supervisor

DOWN_S = 90


def up(options: Namespace) -> int:
    from hkos.cli import configuration
    from hkos.supervisor.run import Supervisor
    from hkos_fastpath.context.paging.trial import check_policies
    from hkos_fastpath.inference.engine import models as engine
    from hkos_policies.policy import warnings

    home = inside(lobby.own(), "start a kernel there; set HKOS_HOME to a folder of your own")
    config, path = configuration.find(options.config)
    check_policies(config)
    notes = warnings(config)
    for model in configuration.embedded_models(config):
        if not engine.installed():
            notes.append(f"there is no embedded engine to run {model}. {engine.HOW_TO_INSTALL}")
        elif options.detach and not engine.is_cached(model):
            notes.append(f"the first call waits for {model} to download; hkos pull does it now")
    supervisor = Supervisor(home, config, path, options.mode, options.unconfined)
    for note in (*notes, *map(inert, supervisor.notes)):
        print("note:", note, file=sys.stderr, flush=True)
    return (
        _detach(supervisor, home) if options.detach else _supervise(supervisor, sys.stdout.fileno())
    )


def down(_: Namespace) -> None:
    home = inside(Home.find(), "stop its kernel")
    if not (running := published.read(home)):
        print(f"No kernel is running in {home.root}.")
        return
    # Root takes this number from a file that a lesser user may have written.
    author = (home.run / "status.json").lstat().st_uid
    if author not in (os.getuid(), Path(f"/proc/{running.pid}").stat().st_uid):
        raise Denied(f"the kernel's status names process {running.pid}, which is not its user's")
    os.kill(running.pid, signal.SIGTERM)
    if not published.is_free(home, "supervisor", wait_s=DOWN_S):
        raise Unavailable(f"the supervisor, process {running.pid}, has not stopped in {DOWN_S} s")
    print(f"Stopped the kernel in {inert(str(home.root))}." if running.shared else "Stopped.")


def status(options: Namespace) -> int:
    if not (running := published.read(home := Home.find())):
        raise not_running(home)
    servers, you = health.read(home), ""
    kept = upkeep.Upkeep([], "") if home.guest else upkeep.read(home)
    if not home.guest:
        running = replace(running, restored=(home.root / upkeep.RESTORED).exists())
    else:
        from hkos.reader.client import standing

        try:
            found = standing(home)
            running = replace(running, observed=found.observed)
            servers, you = found.servers, str(found)
        except Denied:
            you = "not named in its policy"
    if options.json:
        more = {"mcp": servers, "witnesses": kept.witnesses, "steward_trouble": kept.trouble}
        print_json({**to_builtins(running), **more, **({"you": you} if you else {})})
    else:
        print(_summary(running), end=f"\n  you     {you}\n\n" if you else "\n\n")
        rows = ((p.name, p.pid, p.restarts) for p in (*running.processes, *running.helpers))
        print_table(("PROCESS", "PID", "RESTARTS"), rows)
        if servers:
            print()
            states = ((s.name, s.domain, "up" if s.up else f"down: {s.cause}") for s in servers)
            print_table(("MCP SERVER", "DOMAIN", "STATE"), states)
        _print_upkeep(kept)
    return 0


def _print_upkeep(kept: upkeep.Upkeep) -> None:
    if kept.witnesses:
        print()
        rows = (
            (each.name, each.length or None, f"failing: {each.trouble}" if each.trouble else "ok")
            for each in kept.witnesses
        )
        print_table(("WITNESS", "RECORDS", "STATE"), rows)
    if kept.trouble:
        print(f"\nThe steward is failing: {inert(kept.trouble)}")


def _summary(running: published.Status) -> str:
    state = "serving" if running.serving else "not serving (it is starting, or see its log)"
    banner = f"{observe_banner(running.observed)}\n" if running.observed else ""
    banner += f"RESTORED: {upkeep.AFTER_RESTORE}; {upkeep.RECONCILE}.\n" * running.restored
    shared = ", shared with other users" if running.shared else ""
    return (
        f"{banner}HKOS is {state} in {running.mode} mode{shared}.\n"
        f"  config  {running.config or 'built in; hkos init writes one'}\n"
        f"  socket  {running.socket}\n"
        f"  url     {running.url}"
    )


def _supervise(supervisor: "Supervisor", announce_fd: int) -> int:
    import asyncio
    import logging

    def announce(running: published.Status) -> None:
        os.write(announce_fd, f"{_summary(running)}\n".encode())

    logging.basicConfig(format="%(asctime)s supervisor: %(message)s")
    return 0 if asyncio.run(supervisor.run(announce)) else 1


def _detach(supervisor: "Supervisor", home: Home) -> int:
    log, (listen, announce) = (home.root / "kernel.log").open("a+"), os.pipe()
    start = log.tell()
    if os.fork() == 0:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        os._exit(_supervise(supervisor, announce))
    os.close(announce)
    if summary := os.read(listen, 1 << 16).decode():
        print(f"{summary}  log     {log.name}")
        return 0
    log.seek(start)
    raise Unavailable(f"the kernel did not start:\n{log.read().rstrip()}")
