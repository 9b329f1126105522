"""`hkos bench audit`: writing, verifying, restarting on and searching a large log."""

import os
import subprocess
import tempfile
import time
import tracemalloc
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from statistics import median

from msgspec import json

from hkos import python
from hkos.abi import records as ev
from hkos.abi.errors import Unavailable
from hkos.home import Home
from hkos.steward.snapshotting import REPLAY_BYTES, listed
from hkos.supervisor import scratch
from hkos_bench.audit import appending, episodes, history
from hkos_bench.report import Report, progress
from hkos_tcb import snapshots
from hkos_tcb.store import Store
from hkos_userland.forensics.index import catch_up
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.selection import Selection
from hkos_userland.forensics.verification import verify

ROUNDS = 3
AT_LEAST = {"append_vs_floor": 0.5, "verify_vs_floor": 1 / 3}
AT_MOST = {"restart_s": 2.0, "why_s": 2.0}
METHOD = (
    "append: callers in the core's process each commit a record of a write and wait for its sync;"
    " the floor chains, appends and syncs the same records, encoded beforehand, in groups of as"
    " many. append_vs_floor is the ratio for groups of 100. The large log is one task, run"
    " on a real kernel with a simulated model and copied under new names across a day: {mix}."
    " verify's floor hashes and decodes each record; its peak is of Python's heap. restart_s is"
    " hkos up, from launch until it serves, after a crash at the moment when the next snapshot was"
    " due. why_s is the slowest of hkos audit why on an early, a middle and a late effect. Commands"
    " are timed whole, with the files in the page cache."
)


def run(options: Namespace) -> Report:
    played = episodes.measure(options.data) if options.data else {}
    with tempfile.TemporaryDirectory() as name:
        home, length = Home((folder := Path(name)) / "state"), options.records
        progress("appending")
        sample = history.sample(folder)
        groups = appending.measure(next(r for r, _ in sample if type(r.event) is ev.Wrote), folder)
        progress(f"writing {length:,} records")
        history.write(home, sample, length)
        ratios = {row["group"]: float(row["ratio"] or 0) for row in groups}
        figures = {"append_vs_floor": ratios[appending.HEADLINE]}
        figures["append_vs_floor_lowest"] = min(ratios.values())
        figures |= {"records": length, "log_mb": Store(home).segments().size / 1e6}
        for stage in (_verifying, _indexing, _restarting, _asking):
            progress(stage.__name__.lstrip("_"))
            figures |= stage(home, length)
    kinds = Counter(type(record.event).__name__ for record, _ in sample if record.task)
    method = METHOD.format(mix=", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    return Report(
        method + (f"\n{episodes.METHOD}" if played else ""),
        figures | played,
        AT_LEAST,
        AT_MOST | (episodes.AT_MOST if played else {}),
        tables={"Durable records": groups},
    )


def _verifying(home: Home, length: int) -> dict[str, float]:
    def floor() -> None:
        head, decode = bytes(32), json.Decoder(ev.Record).decode
        for line in Store(home).segments().lines():
            decode(record := line[line.find(b'"record":') + 9 : -2])
            head = sha256(head + sha256(record).digest()).digest()

    rounds = [(_seconds(lambda: verify(home)), _seconds(floor)) for _ in range(ROUNDS)]
    tracemalloc.start()
    verify(home)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "verify_per_s": length / median(ours for ours, _ in rounds),
        "verify_vs_floor": median(bare / ours for ours, bare in rounds),
        "verify_peak_kb": peak / 1e3,
    }


def _indexing(home: Home, _: int) -> dict[str, float]:
    took_s = _seconds(lambda: catch_up(home))
    size = sum(file.stat().st_size for file in home.index.glob("*"))
    return {"index_build_s": took_s, "index_mb": size / 1e6}


def _restarting(home: Home, length: int) -> dict[str, float]:
    home.snapshots.mkdir(0o700)
    record_bytes, taken = Store(home).segments().size / length, []
    # When a snapshot is due depends on its size, which an earlier one foretells.
    early = snapshots.take(home, length // 2).stat().st_size
    tail = min(length // 2, int(max(REPLAY_BYTES, early) / record_bytes))
    size = snapshots.take(home, length - tail).stat().st_size
    for _ in range(ROUNDS):
        began = time.perf_counter()
        with scratch.kernel(home.root.parent):
            taken.append(time.perf_counter() - began)
        for at, newer in listed(home).items():
            if at > length - tail:
                newer.unlink()
    return {"restart_s": median(taken), "restart_records": tail, "snapshot_mb": size / 1e6}


def _asking(home: Home, length: int) -> dict[str, float]:
    def took_s(*command: str) -> float:
        return median(_seconds(lambda: _hkos(home, *command)) for _ in range(ROUNDS))

    log, places = Reader(home), (1, length // 2, length - 100)
    effects = [next(log.records(Selection(first=n, kinds=("Reserved",)))) for n in places]
    return {
        "why_s": max(took_s("audit", "why", str(seq)) for seq, _ in effects),
        "log_of_task_s": took_s("audit", "log", "--task", effects[1][1].task),
        "budget_s": took_s("budget"),
    }


def _hkos(home: Home, *arguments: str) -> None:
    command, env = python.module("hkos", *arguments), {"HKOS_HOME": str(home.root)}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode or not done.stdout:
        raise Unavailable(f"hkos {' '.join(arguments)} failed: {done.stderr}")


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
