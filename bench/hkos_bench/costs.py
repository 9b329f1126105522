"""What each syscall costs in each mode, beside the host's floors.

A host's speed drifts, so all the kernels run at once, and take short turns with the floors.
"""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import TypeVar

import psutil

import hkos
from hkos import operator
from hkos.abi import core
from hkos.placement import MODES
from hkos.supervisor import descriptors, scratch

T = TypeVar("T")

TURN_S, REST_S = 0.04, 0.025
"""The rest lets a kernel write its turn's records before the next turn begins."""
FEW, MANY = 10, 1000
AT_LEAST = {"hybrid_vs_micro": 2.0}
AT_MOST = {"syscall_vs_echo": 3, "hybrid_vs_macro": 1.15, f"cost_at_{MANY}_vs_{FEW}": 1.5}
METHOD = (
    f"One blocking client makes one call at a time, with audit on, for each of {FEW} connected"
    f" agents in turn ({MANY:,} for the crowd). Values are 1 KB, and new at each write. The client"
    " caches nothing, and the tool is a Python function in its sandbox. The floors are a bare"
    " uvloop echo on a unix socket, and a synced append. All take turns of"
    f" {TURN_S * 1e3:g} ms. Costs are medians, and a ratio is the median of each round's."
)

CONFIG = """
[kernel]
listen = "127.0.0.1:0"
risk_budget = "1000000000/day"
[tools.echo]
python = "tools:echo"
effect = "read"
[tools.pay]
python = "tools:echo"
risk = "args.amount"
targets = []
"""

ECHO = """
import asyncio, socket, uvloop
class Echo(asyncio.Protocol):
    def connection_made(self, transport): self.write = transport.write
    def data_received(self, data): self.write(data)
    def connection_lost(self, error): loop.stop()
loop = uvloop.new_event_loop()
kept = loop.run_until_complete(loop.create_unix_connection(Echo, sock=socket.socket(fileno=0)))
loop.run_forever()
"""

Call = Callable[[], object]


def lay_out(folder: Path, agents: int = 1) -> Path:
    """For a kernel whose agents are `bench0`, `bench1` and so on."""
    folder.mkdir()
    tables = (f'[agents.bench{n}]\ntools = ["echo", "pay"]\n' for n in range(agents))
    (folder / "hkos.toml").write_text(CONFIG + "".join(tables))
    (folder / "tools.py").write_text("def echo(amount): return amount\n")
    return folder


def measure(calls: Collection[str] | None, rounds: int) -> dict[str, float]:
    """`mem_read` and these calls, or all of them. All else has a third as many rounds."""
    descriptors.raise_limit()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        floors = stack.enter_context(_floors(Path(name)))
        modes = {m: stack.enter_context(_kernel(Path(name, m), m, FEW)) for m in MODES}
        crowd = stack.enter_context(_kernel(Path(name, "crowd"), "hybrid", MANY))
        reads = {f"{mode}_mem_read": each.pop("mem_read") for mode, each in modes.items()}
        reads |= {"crowd_mem_read": crowd["mem_read"], "echo": floors["echo"]}
        turns = interleave(reads, rounds, REST_S)
        others = {"sync": floors["sync"]} | {
            f"{mode}_{call}": modes[mode][call]
            for call in calls or modes["hybrid"]
            for mode in MODES
        }
        turns |= interleave(others, fewer := max(3, rounds // 3), REST_S / 5)
        with on_one_core():
            pair = {f"one_core_{name}": reads[name] for name in ("hybrid_mem_read", "echo")}
            return figures(turns | interleave(pair, fewer, REST_S))


def figures(turns: dict[str, list[list[float]]]) -> dict[str, float]:
    """From the seconds that each call took, by contender and round."""

    def ratio(over: str, under: str) -> float:
        pairs = zip(turns[over], turns[under], strict=True)
        return median(median(above) / median(below) for above, below in pairs)

    found = {
        "syscall_vs_echo": ratio("hybrid_mem_read", "echo"),
        "syscall_vs_echo_on_one_core": ratio("one_core_hybrid_mem_read", "one_core_echo"),
        "hybrid_vs_micro": ratio("micro_mem_read", "hybrid_mem_read"),
        "hybrid_vs_macro": ratio("hybrid_mem_read", "macro_mem_read"),
        f"cost_at_{MANY}_vs_{FEW}": ratio("crowd_mem_read", "hybrid_mem_read"),
    }
    found |= {f"{name}_us": median(map(median, each)) * 1e6 for name, each in turns.items()}
    # Records are written in batches, which a median does not feel.
    hot = ("echo", *(f"{name}_mem_read" for name in (*MODES, "crowd")))
    return found | {f"{name}_mean_us": median(map(fmean, turns[name])) * 1e6 for name in hot}


def rotated(items: Iterable[T], steps: int) -> list[T]:
    """So that none is always first."""
    every = list(items)
    return every[(steps := steps % len(every)) :] + every[:steps]


def interleave(calls: dict[str, Call], rounds: int, rest_s: float) -> dict[str, list[list[float]]]:
    turns = defaultdict[str, list[list[float]]](list)
    for number in range(rounds):
        for name in rotated(calls, number):
            (call := calls[name])()
            costs_s, end_s = list[float](), time.perf_counter() + TURN_S
            while (began_s := time.perf_counter()) < end_s or not costs_s:
                call()
                costs_s.append(time.perf_counter() - began_s)
            turns[name].append(costs_s)
            time.sleep(rest_s)
    return turns


@contextmanager
def on_one_core() -> Iterator[None]:
    """Waking another core can cost more than a call, and Linux may place the two pairs unalike."""
    cores, own = os.sched_getaffinity(0), psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(OSError):  # A tool's worker may have gone.
            os.sched_setaffinity(process.pid, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def _floors(folder: Path) -> Iterator[dict[str, Call]]:
    ours, theirs = socket.socketpair()
    command, value = [sys.executable, "-c", ECHO], bytes(1024)
    descriptor = os.open(folder / "floor", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_DSYNC)
    with (
        os.fdopen(descriptor, "wb", buffering=0) as file,
        theirs,
        subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True),
        ours,
    ):
        yield {
            "echo": lambda: (ours.send(value), ours.recv(1 << 16)),
            "sync": partial(file.write, value),
        }


@contextmanager
def _kernel(folder: Path, mode: str, agents: int) -> Iterator[dict[str, Call]]:
    values = map("{:01022}".format, itertools.count())
    with scratch.kernel(lay_out(folder, agents), "--mode", mode) as home, ExitStack() as stack:

        def join(number: int) -> tuple[str, hkos.Task]:
            task = hkos.connect(key := operator.ask(home, core.CreateKey(f"bench{number}")))
            task.mem_write("note", next(values))
            return key, task

        def connect_and_exit() -> None:
            os.environ["HKOS_SOCKET"] = str(home.gate_socket)  # There are other kernels.
            hkos.connect(keys[0]).close()

        pool = stack.enter_context(ThreadPoolExecutor(8))  # Calls at once share their syncs.
        keys, tasks = zip(*pool.map(join, range(agents)), strict=True)
        stack.callback(lambda: list(pool.map(hkos.Task.close, tasks)))
        task = itertools.cycle(tasks).__next__
        yield {
            "mem_read": lambda: task().mem_read("note"),
            "mem_write": lambda: task().mem_write("note", next(values)),
            "tool_invoke": lambda: task().tool_invoke("echo", {"amount": 1}),
            "irrev_commit": lambda: task().irrev_commit(
                "pay", {"amount": 1}, key=next(values)[-20:]
            ),
            "checkpoint": lambda: task().checkpoint(next(values)),
            "fork_and_exit": lambda: task().fork().close(),
            "connect_and_exit": connect_and_exit,
        }
