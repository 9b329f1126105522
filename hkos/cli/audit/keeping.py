"""`hkos audit rotate`, `snapshot`, `erase` and `archive`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Denied, Unavailable
from hkos.cli import configuration
from hkos.cli.output import inert, print_json
from hkos.home import Home
from hkos.steward import ageing, erasure, orders, retention, snapshotting
from hkos.steward.archive import LOOK_S, within
from hkos.supervisor import status, upkeep, witnesses
from hkos_policies.amounts import duration_ns
from hkos_policies.problems import ConfigError, at
from hkos_userland.forensics.reader import reading

NAMED = 5


def rotate(options: Namespace) -> None:
    with keeping("change its key") as home:
        key = operator.ask(home, core.Rotate())
    if options.json:
        print_json({"public_key": key})
        return
    print(f"Checkpoints are now signed by {key}.")
    print("The old key vouches for it in the log, and is deleted. Backups still have that one.")


def snapshot(options: Namespace) -> None:
    with keeping("take a snapshot") as home:
        orders.flush(home)
        taken = snapshotting.take(home)
    if options.json:
        print_json({"records": int(taken.stem), "file": str(taken)})
    else:
        print(inert(f"A start now begins after record {int(taken.stem)}, from {taken}."))


def erase(options: Namespace) -> None:
    with keeping("erase a task") as home:
        plan = erasure.foresee(home, options.task)
    if plan.slots:
        confirm(options, _consequences(plan), "This cannot be undone. Erase?")
        with keeping("erase a task") as home:
            erasure.erase(home, options.task)
    if options.json:
        print_json(plan)
    else:
        print(inert(f"Erased {plan.tasks[0]}." if plan.slots else "It was erased already."))


def archive(options: Namespace) -> None:
    audit = configuration.current(options.config)[0].audit
    if not (audit.archive or audit.retention or options.older_than):
        raise ConfigError(
            "[audit] has neither archive nor retention; set one, or give --older-than"
        )
    with at("--older-than"):
        age_ns = duration_ns(options.older_than or audit.retention) or 0
    folder = Path(audit.archive) if audit.archive else None
    with keeping("retire its log") as home:
        if folder and (running := status.read(home)) and audit.archive not in running.hidden:
            raise Unavailable(f"{folder} is new to the kernel; run hkos down, then hkos up")
        orders.flush(home)
        retention.finish(home)
        ageing.close_segments(home, age_ns)
        if length := ageing.due(home, age_ns):
            if folder:
                within(LOOK_S, folder, partial(witnesses.prepare, folder, home))
            elif options.older_than:
                warning = f"There is no archive, so records up to {length} will be gone for good."
                confirm(options, [warning], "Remove them?")
            retention.retire(home, length, folder)
    if options.json:
        print_json({"retired": length, "archive": audit.archive})
    elif length:
        print(inert(f"Records up to {length} are {f'in {folder}' if folder else 'removed'}."))
    else:
        print("Nothing to retire: a segment goes only once its last record is old enough.")


@contextmanager
def keeping(deed: str) -> Iterator[Home]:
    """The state folder, with the steward held off."""
    home = operator.inside(Home.find(), deed)
    if os.path.exists(home.root / upkeep.SWAPPING):  # noqa: PTH110 - it never raises
        raise Unavailable(upkeep.CUT_OFF)
    with reading(home), as_owner(home), orders.alone(home):
        yield home


@contextmanager
def as_owner(home: Home) -> Iterator[None]:
    """Root must neither leave files that the kernel cannot open, nor follow its user's links."""
    os.umask(0o077)
    owner, group, groups = home.root.stat(), os.getegid(), os.getgroups()
    if os.geteuid() != 0 or owner.st_uid == 0:
        yield
        return
    os.setgroups([])
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


def confirm(options: Namespace, consequences: Iterable[str], question: str) -> None:
    """An empty `question` only tells."""
    for line in consequences:
        print(inert(line), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.yes or not question:
        return
    if not sys.stdin.isatty():
        raise Denied("nothing is changed; to go ahead without a terminal, add --yes")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Denied("nothing is changed")


def some(names: list[str]) -> str:
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return ", ".join(names[:NAMED]) + more


def side_effects(plan: erasure.Erasure) -> Iterator[str]:
    if plan.live:
        yield f"  Ends the live tasks {some(plan.live)}."
    if plan.holds:
        yield f"  Cancels the held calls {some(plan.holds)}."
    if plan.doubts:
        yield f"  {some(plan.doubts)}: still in doubt, with no arguments left to show."


def _consequences(plan: erasure.Erasure) -> Iterator[str]:
    parts = "goals, prompts, replies, arguments, results and checkpoints"
    yield f"Erases the {parts} of {some(plan.tasks)}."
    if len(plan.tasks) > 1:
        yield "  They are one tree of tasks, and share a key."
    yield from side_effects(plan)
    yield "These stay:"
    yield "  its records: times, tools, prices, hosts and memory keys; its idempotency keys hold"
    yield "  values that it wrote to memory" + f", now in {some(plan.memory)}" * bool(plan.memory)
    yield "  other tasks' copies of the same text, and its workspace"
    yield "  backups and bundles made before now, and whatever models and tools kept"
