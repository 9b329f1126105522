"""A long log: one task is run on a real kernel, and its records are copied under new names."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi import records as ev
from hkos.home import Home
from hkos.supervisor import scratch
from hkos.supervisor.founding import found
from hkos_tcb import chain, disk
from hkos_tcb.store import Store
from hkos_tcb.vault import Vault
from hkos_userland.forensics.reader import Reader

DAY_NS = 86_400 * 10**9
CUSTOMERS = 10_000
"""Each has a key of memory that is written again and again. Each order has a new one."""
GROUP = 4096

CONFIG = """
[kernel]
listen = "127.0.0.1:0"
risk_budget = "1000000000/day"
[models.default]
url = "http://127.0.0.1:{port}/v1"
[agents.clerk]
tools = ["lookup", "refund"]
risk_budget = "1000000000/day"
token_budget = "1000000000000/day"
[tools.lookup]
python = "tools:echo"
effect = "read"
[tools.refund]
python = "tools:echo"
risk = "args.amount"
targets = []
"""
ORDER, CUSTOMER = "order-00000000", "customer-00000"

Sample = list[tuple[ev.Record, core.Payloads]]


def sample(folder: Path) -> Sample:
    """Leaves a configuration in `folder`, and gives the records of a boot and of one task."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "hkos.toml").write_text(CONFIG.format(port=port))
    (folder / "tools.py").write_text("def echo(**args):\n    return args\n")
    with subprocess.Popen([sys.executable, "-m", "hkos_bench.instant", str(port)]) as model:
        try:
            with scratch.kernel(folder) as home:
                _work(operator.ask(home, core.CreateKey("clerk")))
        finally:
            model.terminate()
    log = Reader(home)
    opened = [
        (record, {name: list(map(log.plain, parts)) for name, parts in record.sealed.items()})
        for _, record in log.records()
        if not isinstance(record.event, ev.Stopped)
    ]
    home.root.rename(folder / "sample")
    return opened


def _work(key: str) -> None:
    with hkos.connect(key, goal=f"Settle the complaint about {ORDER}.") as task:
        task.llm_infer(f"What does the complaint about {ORDER} ask for?")
        order = task.tool_invoke("lookup", {"order": ORDER, "customer": CUSTOMER})
        task.mem_write(CUSTOMER, {"last_order": ORDER})
        task.mem_read(CUSTOMER)
        task.llm_infer(f"Is a refund due for {order}?")
        task.irrev_commit("refund", {"order": ORDER, "amount": 5}, key=ORDER)
        task.mem_write(ORDER, "refunded")


def write(home: Home, records: Sample, length: int) -> None:
    """A signed log of `length` records over the last day, cut off as by a crash."""
    for folder in (home.root, home.audit, home.payloads, home.keys, home.witness):
        folder.mkdir(0o700)
    found(home)
    store, vault, began_ns = Store(home), Vault(home), time.time_ns() - DAY_NS
    log, lines = store.segments(), []
    for n, record in zip(range(1, length + 1), _copies(records, vault), strict=False):
        stamped = replace(record, at_ns=began_ns + DAY_NS * n // length)
        lines.append(store.chain.extend(json.encode(stamped)))
        if n % GROUP == 0 or n == length:
            for stream, data in (*vault.take(), (log, b"".join(lines))):
                stream.append(data)
                stream.close()
            lines.clear()
    disk.replace(store.witness, json.encode(chain.sign(store.signer(), length, store.chain.head)))


def _copies(records: Sample, vault: Vault) -> Iterator[ev.Record]:
    yield from (record for record, _ in records if not record.task)
    steps = [(json.encode(record), record, parts) for record, parts in records if record.task]
    decode, version, slots = json.Decoder(ev.Record).decode, 0, dict[str, int]()
    for n in range(sys.maxsize):
        fresh = sha256(b"%d" % n).hexdigest()
        names = {ORDER: f"order-{n:08}", CUSTOMER: f"customer-{n % CUSTOMERS:05}"}
        task, slot = steps[0][1].task, vault.slot_for("")
        names[task] = _renamed(task, fresh)
        for text, model, parts in steps:
            record, own = decode(_filled(text, names)), slot
            match event := record.event:
                case ev.TaskStarted():
                    event = replace(event, task=replace(event.task, slot=slot))
                case ev.Wrote(key=key):
                    event = ev.Wrote(key, version := version + 1)
                    own = slots[key] = slots.get(key) or vault.slot_for("")
                case ev.Read(key=key):
                    event = ev.Read(key, version)
                case ev.Reserved(fingerprint=mark, key=str(key)):
                    event = replace(event, fingerprint=fresh[: len(mark)], key=fresh[-len(key) :])
            filled = {name: [_filled(each, names) for each in all] for name, all in parts.items()}
            call = model.call and _renamed(model.call, fresh)
            labels = {label: _renamed(by, fresh) for label, by in model.labels.items()}
            sealed = vault.seal(own, filled)
            yield replace(record, event=event, call=call, labels=labels, sealed=sealed)


def _renamed(id: str, fresh: str) -> str:
    """As long as it was, and of the same kind."""
    kind, dash, rest = id.rpartition("-")
    return kind + dash + sha256((id + fresh).encode()).hexdigest()[: len(rest)]


def _filled(text: bytes, names: dict[str, str]) -> bytes:
    for old, new in names.items():
        text = text.replace(old.encode(), new.encode())
    return text
