"""`hkos bench syscalls`: what each call costs through the SDK, beside the host's floors."""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil

import hkos
from hkos import operator
from hkos.abi import core
from hkos.placement import MODES
from hkos.supervisor import scratch
from hkos_bench import cpu
from hkos_bench.report import Report, progress

SECONDS_EACH = 0.7
STARTS, PAIRS, COMMITS = 5, 200, 1000

CONFIG = """
[kernel]
listen = "127.0.0.1:0"
risk_budget = "1000000000/day"
[agents.bench]
tools = ["echo", "pay"]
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


def run(_: Namespace) -> Report:
    with tempfile.TemporaryDirectory() as name:
        figures = _floors(Path(name))
        for mode in MODES:
            progress(f"{mode} mode")
            folder = _lay_out(Path(name, mode))
            figures[f"{mode}_up_ms"] = median(_start_ms(folder, mode) for _ in range(STARTS))
            figures |= {f"{mode}_{call}_us": cost for call, cost in _calls(folder, mode).items()}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        figures |= _admission(_lay_out(Path(name, "memory")))
    figures["syscall_vs_echo"] = figures["hybrid_mem_read_us"] / figures["echo_us"]
    method = (
        "No model. One blocking client makes one call at a time, with audit on. Values are 1 KB and"
        " new each time, and the tool is a Python function in its sandbox. Medians. The floors are"
        " a bare uvloop echo on a unix socket, and a synced append. With the state in memory,"
        " so that syncs are free: commit_cpu_us is the kernel's CPU for one irrev_commit, and"
        " commit_added_us is how much longer one takes than a tool_invoke, each from an idle host."
    )
    at_most = {f"{mode}_up_ms": 1000.0 for mode in MODES} | {
        "commit_cpu_us": 1000,
        "commit_added_us": 1000,
    }
    return Report(method, figures, at_most=at_most)


def _lay_out(folder: Path) -> Path:
    folder.mkdir()
    (folder / "hkos.toml").write_text(CONFIG)
    (folder / "tools.py").write_text("def echo(amount): return amount\n")
    return folder


def _admission(folder: Path) -> dict[str, float]:
    with (
        scratch.kernel(folder) as home,
        hkos.connect(operator.ask(home, core.CreateKey("bench"))) as task,
    ):
        kernel = [psutil.Process(each.pid) for each in scratch.running(home).processes]

        def cost_s(call: Callable[..., object], tool: str, n: int) -> float:
            time.sleep(0.005)  # The sandbox forks its next worker meanwhile.
            began = time.perf_counter()
            call(tool, {"amount": n}, key=f"{n}")
            return time.perf_counter() - began

        added_s = median(
            cost_s(task.irrev_commit, "pay", n) - cost_s(task.tool_invoke, "echo", n)
            for n in range(PAIRS)
        )
        began_s = cpu.used_s(kernel)
        for n in range(PAIRS, PAIRS + COMMITS):
            task.irrev_commit("pay", {"amount": n}, key=f"{n}")
        return {
            "commit_cpu_us": (cpu.used_s(kernel) - began_s) / COMMITS * 1e6,
            "commit_added_us": added_s * 1e6,
        }


def _floors(folder: Path) -> dict[str, float]:
    ours, theirs = socket.socketpair()
    with theirs, subprocess.Popen([sys.executable, "-c", ECHO], stdin=theirs.fileno()), ours:
        echo = _median_us(lambda: (ours.send(bytes(1024)), ours.recv(1 << 16)))
    descriptor = os.open(folder / "floor", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_DSYNC)
    try:
        return {"echo_us": echo, "sync_us": _median_us(lambda: os.write(descriptor, bytes(1024)))}
    finally:
        os.close(descriptor)


def _start_ms(folder: Path, mode: str) -> float:
    began = time.perf_counter()
    with scratch.kernel(folder, "--mode", mode):
        return (time.perf_counter() - began) * 1e3


def _calls(folder: Path, mode: str) -> dict[str, float]:
    values = (f"{n:01022}" for n in itertools.count())
    with scratch.kernel(folder, "--mode", mode) as home:
        key = operator.ask(home, core.CreateKey("bench"))
        with hkos.connect(key) as task:
            calls: dict[str, Callable[[], object]] = {
                "mem_write": lambda: task.mem_write("note", next(values)),
                "mem_read": lambda: task.mem_read("note"),
                "tool_invoke": lambda: task.tool_invoke("echo", {"amount": 1}),
                "irrev_commit": lambda: task.irrev_commit(
                    "pay", {"amount": 1}, key=next(values)[-20:]
                ),
                "checkpoint": lambda: task.checkpoint(next(values)),
                "fork_and_exit": lambda: task.fork().close(),
                "connect_and_exit": lambda: hkos.connect(key).close(),
            }
            return {name: _median_us(call) for name, call in calls.items()}


def _median_us(call: Callable[[], object]) -> float:
    call()
    costs, end = [], time.perf_counter() + SECONDS_EACH
    while (began := time.perf_counter()) < end:
        call()
        costs.append(time.perf_counter() - began)
    return median(costs) * 1e6
