"""`hkos doctor`: what this host gives the kernel, and how to mend what it lacks."""

import os
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hkos.abi.errors import KernelError, Unavailable
from hkos.cli import configuration, hosting
from hkos.cli.output import inert, print_json
from hkos.cli.remedies import APPARMOR, Host
from hkos.home import Home
from hkos.reader.client import standing
from hkos.supervisor import doors, status, upkeep
from hkos.supervisor.plan import check_secrets, local_embedder
from hkos_fastpath.context.paging.trial import check_policies
from hkos_fastpath.inference.encoder import files as encoder
from hkos_fastpath.inference.engine import models as engine
from hkos_policies import people, policy
from hkos_policies.problems import ConfigError
from hkos_policies.schema import Config
from hkos_sandbox.tiers import Tier, probe

LOW_DISK_BYTES = 1 << 30


class Finding(Struct, frozen=True):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


def doctor(options: Namespace) -> int:
    findings = [*_sandbox()]
    try:
        home = Home.find()
    except Unavailable as error:
        findings.append(Finding("sharing", "fail", str(error)))
    else:
        findings.append(_membership(home) if home.guest else _state(home))
        if not home.guest:
            findings += _upkeep(home)
        if options.config or not home.guest:
            findings += _configuration(options.config, home)
    if options.json:
        print_json(findings)
    else:
        for finding in findings:
            print(inert(f"{finding.status:<5} {finding.name:<14} {finding.detail}"))
            if finding.fix:
                print(inert(f"{'':<20} fix: {finding.fix}"))
    return int(any(finding.status == "fail" for finding in findings))


def _configuration(named: Path | None, home: Home) -> Iterator[Finding]:
    try:
        config, path = configuration.find(named)
        check_secrets(config)
        check_policies(config)
    except ConfigError as error:
        yield Finding("configuration", "fail", str(error))
        return
    yield Finding("configuration", "ok", str(path or "built in"))
    yield from (Finding("configuration", "warn", text) for text in policy.warnings(config))
    yield from _models(config)
    yield _search(config)
    if not home.guest:
        yield from _sharing(config, home)


def _sandbox() -> Iterator[Finding]:
    host = probe()
    if host.why.startswith("namespaces are not available"):
        # Any second remedy is for Landlock.
        _, joint, other = host.fix.partition("; or ")
        host = replace(host, fix=f"{Host().namespaces()}{joint}{other}")
    landlock = f"Landlock ABI {host.landlock_abi}" if host.landlock_abi else "no Landlock"
    if host.tier is Tier.FULL:
        yield Finding("sandbox", "ok", f"full tier: namespaces, seccomp, {landlock}")
    elif host.tier is Tier.NO_NAMESPACES:
        yield Finding("sandbox", "warn", f"no-namespaces tier, since {host.why}", host.fix)
    else:
        yield Finding("sandbox", "fail", f"none, so tools are refused: {host.why}", host.fix)
    if host.seccomp and (host.landlock_abi or host.tier is Tier.FULL):
        means = "Landlock" if host.landlock_abi else "a mount namespace"
        yield Finding("fast path", "ok", f"kept from the core's files by {means} and seccomp")
    else:
        yield Finding("fast path", "warn", "nothing keeps it from the core's files", host.fix)


def _state(home: Home) -> Finding:
    nearest = next(folder for folder in (home.root, *home.root.parents) if os.path.exists(folder))  # noqa: PTH110 - it never raises
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("state", "fail", f"{nearest} is no folder to write in", "set HKOS_HOME")
    free = shutil.disk_usage(nearest).free
    running = "a kernel is running" if status.read(home) else "no kernel is running"
    detail = f"{home.root}, {free / 2**30:.1f} GB free; {running}"
    if free < LOW_DISK_BYTES:
        return Finding(
            "state", "warn", detail, "free some space: on a full disk, calls are refused"
        )
    return Finding("state", "ok", detail)


def _upkeep(home: Home) -> Iterator[Finding]:
    """With the kernel down, this is how its last run ended."""
    kept = upkeep.read(home)
    for witness in kept.witnesses:
        if witness.trouble:
            fix = "mend it, and it gets the newest checkpoint; until then a cut may go unseen"
            yield Finding("witness", "warn", f"{witness.name} fails: {witness.trouble}", fix)
        else:
            yield Finding("witness", "ok", f"{witness.name} has seen {witness.length} records")
    if kept.trouble:
        yield Finding("steward", "warn", kept.trouble, "mend it; the steward tries every minute")
    if os.path.exists(home.root / upkeep.RESTORED):  # noqa: PTH110 - it never raises
        yield Finding("restore", "warn", upkeep.AFTER_RESTORE, upkeep.RECONCILE)


def _sharing(config: Config, home: Home) -> Iterator[Finding]:
    running, folder = status.read(home), doors.lobby_of(home)
    if running and running.shared:
        yield Finding("sharing", "ok", f"other users reach it in {Path(running.socket).parent}")
    elif not people.serves_others(config):
        yield Finding("sharing", "ok", "private: the configuration names no other user")
        return
    elif trouble := doors.obstacle(folder):
        yield Finding("sharing", "fail", *trouble)
    elif running:
        detail = "the configuration names other users, but the running kernel is private"
        yield Finding("sharing", "warn", detail, "hkos down, then hkos up")
    else:
        yield Finding("sharing", "ok", f"other users will reach it in {folder}")
    if closed := hosting.closed_folder():
        detail = f"other users cannot run this installation, since {closed} is closed to them"
        yield Finding("sharing", "warn", detail, hosting.REINSTALL)
    if os.getuid() == 0 and Host().lacks_profile():
        yield Finding("sharing", "warn", "AppArmor keeps namespaces from other users", APPARMOR)


def _membership(home: Home) -> Finding:
    try:
        return Finding("sharing", "ok", f"to the kernel in {home.root} you are {standing(home)}")
    except KernelError as error:
        return Finding("sharing", "fail", str(error))


def _models(config: Config) -> Iterator[Finding]:
    for name, model in policy.models(config).items():
        local = model.model or engine.DEFAULT_MODEL
        if model.url:
            yield Finding("model", "ok", f"{name} is at {', '.join(model.urls)} (not contacted)")
        elif not engine.installed():
            grade: Literal["warn", "fail"] = "fail" if config.models else "warn"
            yield Finding(
                "model", grade, f"{name} needs the embedded engine", engine.HOW_TO_INSTALL
            )
        elif engine.is_cached(local):
            yield Finding("model", "ok", f"{name} is {local}, on the embedded engine")
        else:
            yield Finding("model", "warn", f"{name}: {local} is not downloaded yet", "hkos pull")


def _search(config: Config) -> Finding:
    if not config.memory.vectors:
        return Finding("search", "ok", "by words alone: vectors are switched off")
    if server := config.memory.server:
        return Finding("search", "ok", f"memory's text is sent to model {server} for vectors")
    if not (local := local_embedder(config)):
        detail = "by words alone: there is no embedding model"
        return Finding("search", "warn", detail, encoder.HOW_TO_INSTALL)
    if not (folder := encoder.find(local)):
        return Finding("search", "warn", f"{local} is not downloaded yet", "hkos pull")
    if missing := encoder.lacks(folder):
        fix = "name a sentence-transformers model under [memory]"
        return Finding("search", "fail", f"{local} has no {missing}", fix)
    return Finding("search", "ok", f"vectors come from {local}, on this host")
