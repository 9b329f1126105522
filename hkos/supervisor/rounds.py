"""Calls in the steward when the log has grown. Between rounds, there is no such process."""

import asyncio
import logging
import os
import time
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable
from contextlib import suppress

from hkos import wire
from hkos.home import Home
from hkos.supervisor import upkeep
from hkos.supervisor.plan import Plan, Program

LOOK_S = 1
RETRY_S = 60
RETENTION_S = 600
"""How often an idle kernel looks for segments that have aged out."""
LONGEST_S = 3600
NICENESS = 10


async def keep(plan: Plan, on_reconciled: Callable[[], None]) -> None:
    home, tended_bytes, due = plan.home, 0, 0.0
    restored, failed = (home.root / upkeep.RESTORED).exists(), False
    while True:
        await asyncio.sleep(LOOK_S)
        if restored and not (restored := (home.root / upkeep.RESTORED).exists()):
            on_reconciled()
        size, ageing = _size(home), plan.config.audit.retention is not None
        late = time.monotonic() >= due
        if late if failed else size - tended_bytes >= upkeep.ROUND_BYTES or (ageing and late):
            failed = not await _round(plan.steward(), home)
            tended_bytes, due = size, time.monotonic() + (RETRY_S if failed else RETENTION_S)


def _size(home: Home) -> int:
    """The log's bytes, retired ones included."""
    with suppress(OSError, ValueError):
        last = max(home.audit.glob("*.log"))
        return int(last.stem) + last.stat().st_size
    return 0


async def _round(steward: Program, home: Home) -> bool:
    """Every step of one is safe against a crash, so it may be killed at any time."""
    try:
        process = await asyncio.create_subprocess_exec(
            *steward.arguments,
            stdin=PIPE,
            stdout=DEVNULL,
            cwd=home.run,
            env=steward.environment,
            process_group=0,  # A session of its own could get a full share, however nice.
        )
    except OSError as error:
        logging.error("the steward could not be started: %s", error)
        return False
    try:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, NICENESS)
        if steward.greeting and process.stdin:
            process.stdin.write(wire.frame(steward.greeting()))
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), LONGEST_S)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        status = await process.wait()
    if status not in (0, upkeep.REPORTED):
        upkeep.report_round(home, f"its round ended with status {status}; see the kernel's log")
    return status == 0
