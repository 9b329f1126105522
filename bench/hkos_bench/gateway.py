"""`hkos bench gateway`: what the HTTP door adds to a model call, beside other gateways."""

import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil
import uvloop

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Unavailable
from hkos.supervisor import descriptors, scratch
from hkos_bench import cpu, peers
from hkos_bench.load import Tally, Target, drive
from hkos_bench.peers import Gateway
from hkos_bench.report import Report, progress

SIZES = {"1kb": 1 << 10, "100kb": 100 << 10}
CONNECTIONS, STREAMS, SECONDS = 32, 500, 3

CONFIG = """
[kernel]
listen = "127.0.0.1:0"
token_budget = "100000000000/day"
[models.default]
url = "{upstream}/v1"
[domains.bench]
token_budget = "100000000000/day"
[agents.bench]
domain = "bench"
token_budget = "100000000000/day"
"""


def run(options: Namespace) -> Report:
    descriptors.raise_limit()
    port, samples = peers.free_port(), defaultdict[str, list[float]](list)
    starters = {"hkos": _hkos}
    if options.peers:
        starters |= {"router": peers.router, "portkey": peers.portkey, "litellm": peers.litellm}
    with ExitStack() as stack:
        stack.enter_context(
            peers.serving([sys.executable, "-m", "hkos_bench.instant", str(port)], port)
        )
        gateways = {
            n: stack.enter_context(start(f"http://127.0.0.1:{port}"))
            for n, start in starters.items()
        }
        ours = gateways["hkos"]
        figures = {"hkos_idle_mb": sum(p.memory_info().rss for p in ours.processes) / 2**20}
        for gateway in gateways.values():
            uvloop.run(
                drive(gateway.target, connections=CONNECTIONS, seconds=1, size_bytes=1 << 10)
            )
        for number in range(1, max(1, options.runs) + 1):
            for name, gateway in gateways.items():
                progress(f"round {number}: {name}")
                for figure, value in _measure(name, gateway, Target(port)):
                    samples[f"{name}_{figure}"].append(value)
        streams = uvloop.run(
            drive(ours.target, connections=STREAMS, seconds=0, size_bytes=1 << 10, stream=True)
        )
    figures |= {"streams_finished": len(streams.latencies_s)}
    figures |= {name: median(values) for name, values in samples.items()}
    at_least, at_most = {"streams_finished": float(STREAMS)}, {"hkos_idle_mb": 200.0}
    if options.peers:
        for size, suffix in (("1kb", ""), ("100kb", "_100kb")):
            for ratio, figure, peer in (
                ("rps_vs_litellm", "rps", "litellm"),
                ("rps_vs_portkey", "rps", "portkey"),
                ("latency_vs_litellm", "added_us", "litellm"),
                ("cpu_vs_router", "cpu_us", "router"),
            ):
                pairs = zip(
                    samples[f"hkos_{figure}_{size}"],
                    samples[f"{peer}_{figure}_{size}"],
                    strict=True,
                )
                figures[ratio + suffix] = median(mine / theirs for mine, theirs in pairs)
        at_least |= {"rps_vs_litellm": 50, "rps_vs_portkey": 5}
        at_most |= {"latency_vs_litellm": 1 / 25, "cpu_vs_router": 2.5}
    method = (
        "Simulated model, which answers at once. Chat Completions, not streamed; every body is"
        " unique, so each is a new conversation. HKOS checks the key and budgets at three levels"
        " and seals every payload; its time ends when its log is on disk and signed, and its CPU"
        f" counts all its processes. Throughput and CPU at {CONNECTIONS} connections; added latency"
        " is the median at one, less that of calling the model directly. The load and the model"
        f" share the cores. Medians of {max(1, options.runs)} interleaved rounds."
    )
    return Report(method, figures, at_least, at_most)


@contextmanager
def _hkos(upstream: str) -> Iterator[Gateway]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hkos.toml").write_text(CONFIG.format(upstream=upstream))
        with scratch.kernel(Path(folder)) as home:
            key, running = operator.ask(home, core.CreateKey("bench")), scratch.running(home)

            def drain() -> None:
                hkos.connect(key).close()  # An exit follows every earlier record into the log.
                operator.ask(home, core.Sign())

            time.sleep(1)  # until its helpers have started, too
            supervisor = psutil.Process(running.pid)
            target = Target(int(running.url.rpartition(":")[2]), {"authorization": f"Bearer {key}"})
            yield Gateway(target, [supervisor, *supervisor.children(recursive=True)], drain)


def _measure(name: str, gateway: Gateway, direct: Target) -> Iterator[tuple[str, float]]:
    def load(target: Target, connections: int, seconds: float, size: int) -> Tally:
        tally = uvloop.run(drive(target, connections=connections, seconds=seconds, size_bytes=size))
        if tally.failures:
            raise Unavailable(f"{tally.failures} requests through {name} failed")
        return tally

    for label, size in SIZES.items():
        floor, through = (
            median(load(target, 1, 1, size).latencies_s) for target in (direct, gateway.target)
        )
        yield f"added_us_{label}", (through - floor) * 1e6
        gateway.drain()
        began, began_cpu_s = time.perf_counter(), cpu.used_s(gateway.processes)
        answered = len(load(gateway.target, CONNECTIONS, SECONDS, size).latencies_s)
        gateway.drain()
        yield f"rps_{label}", answered / (time.perf_counter() - began)
        yield f"cpu_us_{label}", (cpu.used_s(gateway.processes) - began_cpu_s) / answered * 1e6
