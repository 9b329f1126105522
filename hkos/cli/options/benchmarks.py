"""`hkos bench`."""

from argparse import ArgumentParser
from pathlib import Path

from hkos.cli.options.common import Declare, whole

_count = whole(1, 1000)


def declare(command: Declare) -> None:
    def bench(
        name: str, about: str, *, module: str = "", runs: int = 0, peers: str = ""
    ) -> ArgumentParser:
        made = command(name, "bench:run", about, json=True)
        made.set_defaults(name=module or name)
        made.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
        if runs:
            about = f"interleaved rounds, of which medians are shown; default: {runs}"
            made.add_argument("--runs", type=_count, default=runs, metavar="N", help=about)
        if peers:
            made.add_argument("--peers", action="store_true", help=f"install and run {peers} too")
        return made

    def data(parser: ArgumentParser, files: str, *, required: bool = False) -> None:
        about = f"holds {files}"
        parser.add_argument("--data", type=Path, metavar="DIR", required=required, help=about)

    about = "16 agents, through the kernel and without"
    agents = bench("agents", about, runs=3, peers="llama-server")
    data(agents, "tau*.jsonl.gz")
    agents.add_argument(
        "--only", action="append", metavar="WORKLOAD", help="run just this; may be repeated"
    )
    about = "one workload under no kernel, macro, micro and hybrid"
    modes = bench("modes", about, module="modes.command")
    modes.add_argument("--long", action="store_true", help="more tickets, and three rounds")
    modes.add_argument("--runs", type=_count, metavar="N", help="interleaved rounds; default: 1")
    data(modes, "tau*.jsonl.gz, to replay as the workload")
    modes.add_argument(
        "--out", type=Path, metavar="DIR", help="gets JSON and plots; default: a new folder"
    )
    modes.add_argument("--url", help="score your own model server, in place of the engine")
    modes.add_argument("--model", metavar="NAME", help="the model to ask it for")
    modes.add_argument("--api", choices=("chat", "responses", "messages"), help="default: chat")
    modes.add_argument("--key-env", metavar="VARIABLE", help="the variable that holds its key")
    bench("syscalls", "the cost of each syscall, in each mode")
    bench("gateway", "what the HTTP door adds to a call", runs=3, peers="other gateways")
    bench("sandbox", "tool calls and confined runs", runs=3, peers="other sandboxes")
    about = "recorded arrivals, on 1 to 64 simulated servers"
    data(
        bench("traces", about, module="traces.command"), "arrivals*.jsonl.gz or webagent*.jsonl.gz"
    )
    failover = bench("failover", "kill one of two real model servers under load", runs=3)
    failover.add_argument(
        "--gguf", type=Path, metavar="FILE", help="the model; default: the small built-in one"
    )
    audit = bench("audit", "writing, verifying and searching a large log", module="audit.command")
    data(audit, "tau*.jsonl.gz, to record and replay")
    audit.add_argument(
        "--records", type=whole(1000, 10**8), default=10**6, metavar="N", help="default: 1000000"
    )
    crashes = bench("crashes", "simulated crashes, and real kills", module="crashes.command")
    for flag, usual in (("--crashes", 10_000), ("--kills", 200), ("--seed", 0)):
        about = f"default: {usual}"
        crashes.add_argument(flag, type=whole(0, 10**18), default=usual, metavar="N", help=about)
    about = "the pager, on a synthetic trace and on recorded runs"
    data(bench("paging", about, module="paging.command"), "swe*.jsonl.gz")
    about = "recall, search and cached reads"
    data(memory := bench("memory", about, module="memory.command"), "locomo*.jsonl.gz")
    about = "entries to search among; default: 100000"
    memory.add_argument("--items", type=whole(100, 10**6), default=10**5, metavar="N", help=about)
    for name, about, files in (
        ("translation", "recorded episodes, in every API", "tau*.jsonl.gz"),
        ("injection", "recorded prompt injections, through the gateway", "agentdojo*.jsonl.gz"),
        ("admission", "recorded writes, under budgets of each size", "tau*.jsonl.gz"),
    ):
        data(bench(name, about), files, required=True)
