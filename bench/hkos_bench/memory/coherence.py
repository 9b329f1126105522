"""What the agent's cache saves a reader, and what it costs a writer."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import IO, cast

import hkos
from hkos import operator
from hkos.abi import core
from hkos.supervisor import scratch
from hkos_bench import costs
from hkos_bench.report import Report, progress

KEY, MODES = "shared/note", ("hybrid", "macro")
ROUNDS, WRITES, CROWD = 15, 30, 100

METHOD = (
    "Coherence, with no model. Values are strings of 1 KB, and clients block, on unix sockets."
    f" Reads take turns of {costs.TURN_S * 1e3:g} ms, on all cores and on one."
    " cached_vs_syscall is the median of the quickest mem_read, in hybrid or macro mode, over the"
    " mean of memory.get, which counts its renewals. Before each durable write every reader takes"
    " a lease; then it is idle, or stopped by a signal."
)

READER = """
import sys, hkos
with hkos.connect() as task:
    for _ in sys.stdin:
        task.memory.get(sys.argv[1])
        print(flush=True)
"""

CONFIG = """
[kernel]
listen = "127.0.0.1:0"
[agents.bench]
"""


def run(_: Namespace) -> Report:
    progress("coherence")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        kernels = {mode: stack.enter_context(_kernel(Path(name, mode), mode)) for mode in MODES}
        figures = _reads({mode: _connect(env, stack) for mode, env in kernels.items()})
        figures |= _writes(kernels["hybrid"], stack)
    return Report(METHOD, figures, at_least={"cached_vs_syscall": 10})


def _reads(tasks: dict[str, hkos.Task]) -> dict[str, float]:
    for task in tasks.values():
        task.mem_write(KEY, "x" * 1022)
    calls: dict[str, costs.Call] = {
        mode: partial(task.mem_read, KEY) for mode, task in tasks.items()
    }
    calls["cached"] = partial(tasks["hybrid"].memory.get, KEY)
    placements = [costs.interleave(calls, ROUNDS, costs.REST_S)]
    with costs.on_one_core():
        placements.append(costs.interleave(calls, ROUNDS, costs.REST_S))
    syscall_s = min(median(map(median, turns[mode])) for turns in placements for mode in tasks)
    cached_s = median(fmean(turn) for turns in placements for turn in turns["cached"])
    return {
        "cached_read_us": cached_s * 1e6,
        "read_syscall_us": syscall_s * 1e6,
        "cached_vs_syscall": syscall_s / cached_s,
    }


def _writes(env: dict[str, str], stack: ExitStack) -> dict[str, float]:
    writer, *readers = (_connect(env, stack) for _ in range(1 + CROWD))
    values = map("{:01022}".format, itertools.count())
    command = [sys.executable, "-c", READER, KEY]
    other = stack.enter_context(
        subprocess.Popen(command, env=os.environ | env, stdin=-1, stdout=-1, bufsize=0)
    )

    def write_s(holders: list[hkos.Task]) -> float:
        for holder in holders:
            holder.memory.get(KEY)
        time.sleep(2 * costs.REST_S)  # The records of those reads reach the disk meanwhile.
        began_s = time.perf_counter()
        writer.mem_write(KEY, next(values))
        return time.perf_counter() - began_s

    def past_stopped_s() -> float:
        cast(IO[bytes], other.stdin).write(b"\n")
        cast(IO[bytes], other.stdout).readline()
        other.send_signal(signal.SIGSTOP)
        try:
            return write_s([])
        finally:
            other.send_signal(signal.SIGCONT)

    cases = {f"{n}_readers": partial(write_s, readers[:n]) for n in (0, 1, CROWD)}
    timers: dict[str, Callable[[], float]] = {**cases, "stopped_reader": past_stopped_s}
    rounds = [{case: once() for case, once in timers.items()} for _ in range(WRITES)]
    return {f"write_{case}_ms": median(each[case] for each in rounds) * 1e3 for case in timers}


def _connect(env: dict[str, str], stack: ExitStack) -> hkos.Task:
    os.environ["HKOS_SOCKET"] = env["HKOS_SOCKET"]  # There are other kernels.
    try:
        return stack.enter_context(hkos.connect(env["HKOS_KEY"]))
    finally:
        del os.environ["HKOS_SOCKET"]


@contextmanager
def _kernel(folder: Path, mode: str) -> Iterator[dict[str, str]]:
    """Gives the environment of a client."""
    folder.mkdir()
    (folder / "hkos.toml").write_text(CONFIG)
    with scratch.kernel(folder, "--mode", mode) as home:
        key = operator.ask(home, core.CreateKey("bench"))
        yield {"HKOS_SOCKET": str(home.gate_socket), "HKOS_KEY": key}
