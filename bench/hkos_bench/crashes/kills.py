"""`kill -9` of a real kernel's processes, while clients pay and write through it."""

import asyncio
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import psutil
import uvloop

from hkos.home import Home
from hkos.placement import CORE, FAST_PATH, MODES
from hkos.supervisor import scratch
from hkos_bench.crashes.customers import GRANT, Customers
from hkos_bench.crashes.violation import Violations
from hkos_bench.report import progress
from hkos_tcb.chain import Corrupt
from hkos_tcb.store import Store

ROUND = ("core", "fast_path", "spawner", "core", "fast_path", "core", "core", "everything")
"""One start of the kernel. The next is in another mode, on the same state folder."""
PAYERS = WRITERS = 6
PATIENCE_S = 60

TOOL = """
import time

def pay(order, amount):
    with open("books/ledger", "a") as ledger:
        ledger.write(f"{order}\\n")
    time.sleep(0.005)
    return order
"""
CONFIG = """
kernel.listen = "127.0.0.1:0"
models.default.url = "http://model.invalid/v1"

[tools.pay]
python = "tools.teller:pay"
read = ["./tools"]
write = ["./books"]
risk = "args.amount"
targets = []

[agents]
writer = {}
"""


def suffer(kills: int, seed: int) -> tuple[Counter[str], Violations]:
    """The seed picks the victims and the first mode. It cannot repeat a real run."""
    counts, violations = Counter[str](), Violations()
    victims = list(itertools.islice(itertools.cycle(ROUND), kills))
    rounds = [victims[n : n + len(ROUND)] for n in range(0, kills, len(ROUND))]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        customers = Customers(_furnish(folder), Random(seed), violations, counts)
        try:
            for number, each in enumerate([*rounds, []]):  # The last only reads back.
                mode = list(MODES)[(seed + number) % len(MODES)]
                progress(f"{counts['kills']} of {kills} kills; starting in {mode} mode")
                rule = f'{{ tools = ["pay"], risk_budget = {GRANT} }}'
                payers = "".join(f"payer{n} = {rule}\n" for n in range(number + 1))
                (folder / "hkos.toml").write_text(CONFIG + payers)
                with scratch.kernel(folder, "--mode", mode) as home:
                    uvloop.run(_round(home, customers, number, each))
            counts["records"] = sum(1 for _ in Store(home).records())
        except TimeoutError:
            violations.check(False, "recovery", f"it did not serve again in {PATIENCE_S} s")
        except Corrupt as error:
            violations.check(False, "the log verifies", str(error))
        customers.reconcile()
    return counts, violations


def _furnish(folder: Path) -> Path:
    for name, text in (("tools/teller.py", TOOL), ("books/ledger", "")):
        (path := folder / name).parent.mkdir()
        path.write_text(text)
    path.chmod(0o666)  # Under root, tools run as another user.
    return path


async def _round(home: Home, customers: Customers, number: int, victims: list[str]) -> None:
    keep, counts = partial(customers.keep, home), customers.counts
    checks = [keep("writer", partial(customers.read, n)) for n in range(WRITERS)]
    if number:
        checks.append(keep(f"payer{number - 1}", customers.repeat))
    await asyncio.wait_for(asyncio.gather(*checks), PATIENCE_S)

    jobs: list[Coroutine[Any, Any, None]] = []
    if victims:
        jobs += [keep(f"payer{number}", partial(customers.pay, home)) for _ in range(PAYERS)]
        jobs += [keep("writer", partial(customers.write, n)) for n in range(WRITERS)]
    load = [asyncio.create_task(job) for job in jobs]
    try:
        for victim in victims:
            await _until_busy(home, customers, load)
            await asyncio.sleep(customers.random.uniform(0, 0.05))
            mode = scratch.running(home).mode
            counts.update(("kills", f"kills_{victim}", f"kills_in_{mode}"))
            counts.update({f"{kind}_in_flight": n for kind, n in customers.in_flight.items()})
            counts["kills_with_nothing_in_flight"] += not customers.in_flight.total()
            await _kill(home, victim, customers.random)
    finally:
        for client in load:
            client.cancel()
        await asyncio.gather(*load, return_exceptions=True)


async def _until_busy(home: Home, customers: Customers, load: list[asyncio.Task[None]]) -> None:
    """Until new effects and new writes both go through again."""

    def done() -> tuple[int, int]:
        confirmed = sum(order.confirmed for order in customers.orders[first:])
        return confirmed, customers.counts["writes_acknowledged"] - writes

    await _until(lambda: scratch.running(home).serving)
    first, writes = len(customers.orders), customers.counts["writes_acknowledged"]
    await _until(lambda: min(done()) >= PAYERS or any(client.done() for client in load))
    for client in load:
        if client.done():
            client.result()


async def _kill(home: Home, victim: str, random: Random) -> None:
    def pids() -> dict[str, int]:
        status = scratch.running(home)
        return {each.name: each.pid for each in status.processes + status.helpers}

    status = scratch.running(home)
    if victim == "everything":
        family = [supervisor := psutil.Process(status.pid), *supervisor.children(recursive=True)]
        # Stopped first, or one might see another die, and end in good order.
        for signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    signal(process)
        return
    services = {"core": CORE, "fast_path": FAST_PATH}.get(victim, ())
    placed = MODES[status.mode].processes
    name = random.choice([name for name in placed if {*services} & {*placed[name]}] or [victim])
    psutil.Process(pid := pids()[name]).kill()
    await _until(lambda: pids().get(name, pid) != pid)


async def _until(true: Callable[[], object]) -> None:
    async with asyncio.timeout(PATIENCE_S):
        while not true():
            await asyncio.sleep(0.01)
