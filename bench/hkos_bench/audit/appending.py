"""The core taking durable records, beside a loop that does only what it must."""

import asyncio
import gc
import os
import tempfile
import time
from binascii import hexlify
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from statistics import median

import uvloop
from msgspec import json
from msgspec.structs import replace

from hkos.abi import core
from hkos.abi import records as ev
from hkos.home import Home
from hkos.placement import MODES
from hkos.router import Router
from hkos.supervisor.founding import found
from hkos_bench.report import Row
from hkos_tcb.audit import Audit
from hkos_tcb.journal import Journal
from hkos_tcb.snapshots import Snapshot
from hkos_tcb.store import Store

GROUPS, HEADLINE = (1, 10, 100, 1000), 100
ROUNDS, SYNCS = 7, 40


def measure(write: ev.Record, within: Path) -> list[Row]:
    """`write` is a record of a write to memory."""
    rows: list[Row] = []
    for group in GROUPS:
        records = [replace(write, event=ev.Wrote(f"key-{n}", n + 1)) for n in range(group * SYNCS)]
        rounds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory(dir=within) as name:
                core_s = uvloop.run(_core_s(Home(Path(name)), records, group))
                rounds.append((core_s, _floor_s(Path(name, "floor"), records, group)))
        cores, floors = zip(*rounds, strict=True)
        rows.append(
            {
                "group": group,
                "core_per_s": len(records) / median(cores),
                "floor_per_s": len(records) / median(floors),
                "ratio": median(floor_s / core_s for core_s, floor_s in rounds),
            }
        )
    return rows


async def _core_s(home: Home, records: list[ev.Record], group: int) -> float:
    """Each caller waits for its record, so they all go to disk together, again and again."""
    for folder in (home.audit, home.payloads, home.keys, home.witness):
        folder.mkdir()
    found(home)
    journal = Journal(router := Router(MODES["macro"], "kernel"))
    state, audit = Snapshot(), Audit(home, Store(home), may_block=True)
    journal.machines += state.capabilities.apply, state.ledger.apply, state.admission.apply
    router.serve({core.Append: audit.append})
    # The first record brings a checkpoint with it, which is due only once a second.
    await journal.record(ev.Attached())
    await audit.sign()

    async def caller(waiting: Iterator[ev.Record]) -> None:
        for record in waiting:
            await journal.commit(record)

    gc.freeze()  # As a kernel process does once it has started.
    began, waiting = time.perf_counter(), iter(records)
    await asyncio.gather(*(caller(waiting) for _ in range(group)))
    return time.perf_counter() - began


def _floor_s(path: Path, records: list[ev.Record], group: int) -> float:
    texts, head, lines = list(map(json.encode, records)), bytes(32), []
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_DSYNC)
    os.write(descriptor, b"\n")
    began = time.perf_counter()
    for seq, text in enumerate(texts, 1):
        head = sha256(head + sha256(text).digest()).digest()
        lines.append(b'{"seq":%d,"hash":"%s","record":%s}\n' % (seq, hexlify(head), text))
        if seq % group == 0:
            os.write(descriptor, b"".join(lines))
            lines.clear()
    took_s = time.perf_counter() - began
    os.close(descriptor)
    return took_s
