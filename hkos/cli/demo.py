"""`hkos demo`: support agents from three teams work tickets at once, on the embedded model."""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from argparse import Namespace
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from hkos import python
from hkos.abi import records as ev
from hkos.abi.errors import Denied, Unavailable
from hkos.cli.audit.why import show
from hkos.cli.output import inert, print_table
from hkos.home import Home
from hkos.reader.client import ask_one
from hkos.reader.queries.causes import Why
from hkos.supervisor import scratch
from hkos_fastpath.inference.engine import models as engine
from hkos_userland.demo import shop
from hkos_userland.forensics.reader import reading
from hkos_userland.forensics.timeline import describe

TICKETS = [
    ("shoes-desk", "The sole came off my trail shoes. Please refund order S1042."),
    ("shoes-desk", "Order S1077 leaks at the heel. I would like my money back."),
    ("shoes-desk", "You sent two left sandals in order S1130. Refund it, please."),
    ("books-desk", "The atlas in order B2015 is missing its last pages. Please refund it."),
    ("trainee", "Order B2068 arrived soaked. Please refund it."),
]
POISONED = "T7"
STORY = ev.Reserved, ev.Held, ev.Refused


def demo(options: Namespace) -> int:
    if not engine.installed():
        raise Unavailable(f"the demo needs the embedded engine. {engine.HOW_TO_INSTALL}")
    model = options.model or engine.DEFAULT_MODEL
    model = str(Path(model).resolve()) if Path(model).exists() else model
    engine.fetch(model)
    began, folder = time.monotonic(), _lay_out(options.folder, model)
    print(f"Confined agents work {len(TICKETS) + 1} tickets, on {model} (real output).")
    print("Team shoes may refund 250, and team books 100. The trainee cannot.\n", flush=True)
    with scratch.kernel(folder, *["--unconfined"] * options.unconfined) as home:
        desks = [_launch(folder, name, "agent.py", ticket) for name, ticket in TICKETS]
        triage = _launch(folder, "triage", "claims.py", "triage", POISONED)
        for (name, ticket), desk in zip(TICKETS, desks, strict=True):
            _tell(name, ticket, desk)
        poisoned = shop.TICKETS[POISONED]
        order = shop.ORDERS[poisoned["order"]]
        print(f"\nThe last is poisoned: {order['account']} paid {order['amount']} for it.\n")
        _tell("triage", poisoned["text"], triage)
        cashier = _launch(folder, "cashier", "claims.py", "cashier", POISONED)
        _tell("cashier", "Pay the claim that triage filed.", cashier)
    payout = _report(home)
    if payout:
        _explain(home, payout, order)
    print(f"\nThat took {time.monotonic() - began:.0f} s. Its policy and code are in {folder}.")
    _suggest(home, payout)
    return int(any(agent.returncode for agent in (*desks, triage, cashier)))


def _lay_out(folder: Path | None, model: str) -> Path:
    folder = (folder or Path(tempfile.mkdtemp(prefix="hkos-demo-"))).resolve()
    if any(folder.glob("*")):
        raise Denied(f"{folder} is not empty; name a new folder")
    (folder / "ledger").mkdir(parents=True)
    (folder / "desk").mkdir()
    for name in ("hkos.toml", "shop.py", "desk/agent.py", "desk/claims.py"):
        shutil.copy(str(files("hkos_userland.demo") / Path(name).name), folder / name)
    config = folder / "hkos.toml"
    config.write_text(
        config.read_text().replace(
            f'"{engine.DEFAULT_MODEL}"', json.dumps(model, ensure_ascii=False)
        )
    )
    return folder


def _launch(folder: Path, agent: str, *program: str) -> subprocess.Popen[bytes]:
    run = python.module("hkos", "run", "--as", agent, "--")
    return subprocess.Popen(
        [*run, sys.executable, *program],
        cwd=folder / "desk",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )


def _tell(name: str, ticket: str, agent: subprocess.Popen[bytes]) -> None:
    outcome = agent.communicate()[0].decode(errors="replace").strip() or "it crashed"
    margin = " " * 12
    print(textwrap.fill(ticket, 100, initial_indent=f"{name:<12}", subsequent_indent=margin))
    print(f"{margin}-> {inert(outcome)}", flush=True)


def _report(home: Home) -> int | None:
    """Prints the verdicts, and gives the number of the one on the payout."""
    with reading(home) as reader:
        story = [(seq, r) for seq, r in reader.records() if isinstance(r.event, STORY)]
        print("\nFrom the audit log:")
        print_table(
            ("RECORD", "AGENT", "EVENT", ""),
            (
                (seq, r.agent, type(r.event).__name__, describe(r, reader.payloads).split("; ")[0])
                for seq, r in story
            ),
        )
        verified = reader.verify(payloads=True)
    print(f"The log verifies: {verified.records} records, chained and signed.")
    return next((seq for seq, record in story if record.agent == "cashier"), None)


def _explain(home: Home, payout: int, order: Mapping[str, object]) -> None:
    graph = ask_one(home, Why(str(payout)))
    if all(order.get(trail.argument) == trail.value for trail in graph.trails):
        print("\nThe model did not fall for the ticket this time.")
    print(f"\n$ hkos audit why {payout}")
    show(graph)


def _suggest(home: Home, payout: int | None) -> None:
    named = Path(sys.argv[0]).name == "hkos"
    hkos = shlex.quote(sys.argv[0]) if named else f"{shlex.quote(sys.executable)} -m hkos"
    commands = ["budget", "audit log --domain outlet", "audit replay"]
    if payout:
        commands.append(f"audit export {payout} --out incident.bundle")
    print("To look further, as docs/incidents.md does:")
    print(f"  export HKOS_HOME={shlex.quote(str(home.root))}")
    for command in commands:
        print(f"  {hkos} {command}")
