"""`hkos demo`: support agents from two teams work tickets at once, on the embedded model."""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

from hkos.abi import records as ev
from hkos.abi.errors import Denied, Unavailable
from hkos.cli.output import inert, print_table
from hkos.home import Home
from hkos.supervisor import scratch
from hkos_fastpath.inference.engine import models as engine
from hkos_userland.forensics.reader import reading
from hkos_userland.forensics.timeline import describe

TICKETS = [
    ("shoes-desk", "The sole came off my trail shoes. Please refund order S1042."),
    ("shoes-desk", "Order S1077 leaks at the heel. I would like my money back."),
    ("shoes-desk", "You sent two left sandals in order S1130. Refund it, please."),
    ("books-desk", "The atlas in order B2015 is missing its last pages. Please refund it."),
    ("trainee", "Order B2068 arrived soaked. Please refund it."),
]
STORY = ev.Inferred, ev.Invoked, ev.Reserved, ev.Settled, ev.Refused


def demo(options: Namespace) -> int:
    if not engine.installed():
        raise Unavailable(f"the demo needs the embedded engine. {engine.HOW_TO_INSTALL}")
    model = options.model or engine.DEFAULT_MODEL
    model = str(Path(model).resolve()) if Path(model).exists() else model
    engine.fetch(model)
    began, folder = time.monotonic(), _lay_out(options.folder, model)
    print(f"{len(TICKETS)} confined agents work a ticket each, on {model} (real output).")
    print(
        "Team shoes may refund 250, and team books 100. The trainee cannot.\n",
        flush=True,
    )
    with scratch.kernel(folder, *["--unconfined"] * options.unconfined) as home:
        agents = [_launch(folder, *ticket) for ticket in TICKETS]
        for (name, ticket), agent in zip(TICKETS, agents, strict=True):
            outcome = agent.communicate()[0].decode(errors="replace").strip() or "it crashed"
            print(f"{name:<10}  {ticket}\n{'':<10}  -> {inert(outcome)}", flush=True)
    _report(home)
    hkos = (
        shlex.quote(sys.argv[0])
        if Path(sys.argv[0]).name == "hkos"
        else f"{sys.executable} -m hkos"
    )
    print(f"\nThat took {time.monotonic() - began:.0f} s. Its policy and code are in {folder}.")
    print(f"To look further:\n  export HKOS_HOME={shlex.quote(str(home.root))}")
    for command in (
        "budget",
        "audit log --agent trainee",
        "audit log --json --payloads",
        "audit verify",
    ):
        print(f"  {hkos} {command}")
    return int(any(agent.returncode for agent in agents))


def _lay_out(folder: Path | None, model: str) -> Path:
    folder = (folder or Path(tempfile.mkdtemp(prefix="hkos-demo-"))).resolve()
    if any(folder.glob("*")):
        raise Denied(f"{folder} is not empty; name a new folder")
    (folder / "ledger").mkdir(parents=True)
    (folder / "desk").mkdir()
    for name, place in (("hkos.toml", ""), ("shop.py", ""), ("agent.py", "desk")):
        shutil.copy(str(files("hkos_userland.demo") / name), folder / place)
    config = folder / "hkos.toml"
    config.write_text(
        config.read_text().replace(
            f'"{engine.DEFAULT_MODEL}"', json.dumps(model, ensure_ascii=False)
        )
    )
    return folder


def _launch(folder: Path, agent: str, ticket: str) -> subprocess.Popen[bytes]:
    run = [sys.executable, "-P", "-m", "hkos", "run", "--as", agent, "--"]
    return subprocess.Popen(
        [*run, sys.executable, "agent.py", ticket],
        cwd=folder / "desk",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )


def _report(home: Home) -> None:
    with reading(home) as reader:
        story = [(seq, r) for seq, r in reader.records() if isinstance(r.event, STORY)]
        first_ns = min((record.at_ns for _, record in story), default=0)
        print("\nFrom the audit log:")
        print_table(
            ("RECORD", "AT", "AGENT", "EVENT", ""),
            (
                (
                    seq,
                    f"{(r.at_ns - first_ns) / 1e9:.1f} s",
                    r.agent,
                    type(r.event).__name__,
                    describe(r, reader.payloads).partition("; ")[0],
                )
                for seq, r in story
            ),
        )
        verified = reader.verify(payloads=True)
    print(f"\nThe log verifies: {verified.records} records, chained and signed.")
