"""One seed: a new host, its workload, and the crashes that it suffers.

`SWEEP` consecutive seeds begin with the very same story. Each is first cut off at another point of
it, just before or just after a sync, and only then goes its own way. So no sync is missed.
"""

import logging
import os
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import zmq
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct

from hkos.abi import records as ev
from hkos.abi.errors import KernelError
from hkos.home import Home
from hkos_bench.crashes.simulator.agents import Agent
from hkos_bench.crashes.simulator.bank import Bank
from hkos_bench.crashes.simulator.books import Books
from hkos_bench.crashes.simulator.clock import MS, Clock, Process, S
from hkos_bench.crashes.simulator.disk import Disk
from hkos_bench.crashes.simulator.host import Host
from hkos_bench.crashes.simulator.links import Links
from hkos_bench.crashes.simulator.operators import Operators
from hkos_bench.crashes.simulator.terms import DOMAINS, Terms
from hkos_bench.crashes.simulator.trail import Trail
from hkos_bench.crashes.violation import Violations
from hkos_tcb import disk, operator, vault

SWEEP = 200
CRASHES = 20
"""In one life."""
PATIENCE_NS = 120 * S


class Outcome(Struct, frozen=True):
    seed: int
    crashes: int
    """That it was to have."""
    violations: list[tuple[str, str]]
    counts: dict[str, int]
    head: str
    """Of its log. Two runs that agree on this did the same, at the same instants."""


def live(seed: int, crashes: int = CRASHES) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return _Life(seed, crashes, Home(Path(folder))).run()
        except Exception as error:
            error.add_note(f"in the simulator, with --seed {seed} --crashes {crashes}")
            raise


class _Life(logging.Handler):
    def __init__(self, seed: int, crashes: int, home: Home) -> None:
        super().__init__(logging.WARNING)
        self._seed, self._crashes, self._countdown = seed, crashes, seed % SWEEP
        self._counts, self._violations = Counter[str](), Violations()
        random = self._random = Random(f"story {seed // SWEEP}")
        folders = [home.audit, home.payloads, home.keys, home.witness, home.snapshots]
        for folder in folders:
            folder.mkdir()
        clock = self._clock = Clock(random)
        self._disk, self._links = Disk(clock, folders, self._counts), Links(clock, self._counts)
        self._disk.on_sync, self._progress_ns = self._on_sync, 0
        self._trail = Trail(home, self._disk, self._violations)
        self._books = Books(clock, self._disk, self._trail, self._violations)
        self._bank, terms = Bank(self._books), Terms.draw(random)
        self._books.propose(terms)
        self._host = Host(clock, home, self._disk, self._bank, self._violations, terms)
        self._outside = Process(clock, "outside", self._host.fault)

    def run(self) -> Outcome:
        with ExitStack() as stack:
            self._take_over(stack)
            stack.callback(self._bury)
            parties = self._host, self._books, self._bank, self._counts
            agents = [Agent(name, *parties) for name in [*DOMAINS] * 3]
            self._host.power_on()
            for work in (*(agent.work for agent in agents), Operators(*parties).work):
                self._host.start(self._outside, work)
            self._until(lambda: self._counts["crashes"] >= self._crashes)
            self._recover([Agent(name, *parties) for name in DOMAINS])
        self._counts["records"], self._counts["effects"] = self._trail.length, len(self._bank.runs)
        outcomes = [settled.outcome for settled in self._trail.events(ev.Settled)]
        self._counts["effects_in_doubt"] = outcomes.count("in_doubt")
        found = self._violations.found[:1]  # What follows the first is its echo.
        return Outcome(self._seed, self._crashes, found, dict(self._counts), self._trail.head.hex())

    def emit(self, record: logging.LogRecord) -> None:
        """The kernel logs only what it did not expect."""
        if not self._clock.running or self._clock.running.alive:
            self._violations.check(False, "recovery", self.format(record))

    def _recover(self, readers: list[Agent]) -> None:
        """With no more faults, the kernel must serve again, and hold all that it acknowledged."""

        async def read(agent: Agent) -> None:
            while agent in readers:
                try:
                    await agent.read_everything()
                    readers.remove(agent)
                except KernelError:
                    await self._clock.pause(10 * MS)

        self._outside.bury()
        self._outside = Process(self._clock, "outside", self._host.fault)
        for agent in readers:
            self._host.start(self._outside, partial(read, agent))
        self._until(lambda: not readers)
        for erased in self._trail.events(ev.Erased):
            gone = not any(any(self._trail.key(slot)) for slot in erased.slots)
            self._violations.check(gone or readers, "erasure", f"keys {erased.slots} are on disk")
        self._bury_host()
        self._inspect()

    def _until(self, done: Callable[[], object]) -> None:
        self._progress_ns = self._clock.now_ns
        while not (done() or self._violations.found):
            self._clock.step()
            if self._clock.now_ns > self._progress_ns + PATIENCE_NS:
                self._violations.check(False, "recovery", "the kernel no longer serves")

    def _on_sync(self, what: str) -> None:
        if what.startswith("audit"):
            self._trail.catch_up()
        if self._counts["crashes"] >= self._crashes:
            return
        self._countdown -= 1
        if self._countdown < 0:
            self._crash(what)
        elif self._random.random() < 0.005:
            self._links.miss_a_heartbeat()

    def _crash(self, what: str) -> None:
        random, counts, luck = self._random, self._counts, 0.0
        if counts["crashes"]:
            luck = random.random()
        else:
            random.seed(self._seed)
        # Some come in the midst of a recovery, and some after a long calm.
        self._countdown = random.randrange(random.choice((8, 80, 160)))
        self._progress_ns = self._clock.now_ns
        if luck > 0.88 and not self._disk.full:
            kind, self._disk.full = "full_disk", True
            self._clock.after(
                random.randrange(30 * MS), partial(setattr, self._disk, "full", False)
            )
        elif luck > 0.7 and self._host.kill(core=False):
            kind = "fast_path"
        elif luck > 0.4 and self._host.kill(core=True):
            kind = "core"
        else:
            kind = "power"
            self._host.power_off()
            self._clock.after(0, self._reboot)
        counts.update(("crashes", f"crashes_{kind}", f"crashes_in_{self._host.mode}"))
        counts[f"at {what}"] += 1

    def _reboot(self) -> None:
        self._inspect()
        self._host.power_on()

    def _inspect(self) -> None:
        self._disk.cut_power()
        self._trail.catch_up()
        founded = self._trail.length or (self._host.home.witness / "checkpoint.json").exists()
        if founded and not self._violations.found:
            self._trail.compare()

    def _bury_host(self) -> None:
        for process in self._host.power_off():
            process.bury()

    def _bury(self) -> None:
        self._bury_host()
        self._outside.bury()
        self._disk.release()

    def _take_over(self, stack: ExitStack) -> None:
        """Put the simulated world in the place of the real one, for all of this process."""
        random, clock = self._random, self._clock

        async def no_socket(*_: object) -> None:
            pass

        def new_key() -> Ed25519PrivateKey:
            return Ed25519PrivateKey.from_private_bytes(random.randbytes(32))

        swaps: list[tuple[object, dict[str, object]]] = [
            (time, {"time_ns": clock.time_ns, "monotonic": clock.monotonic}),
            (os, {"urandom": random.randbytes, **self._disk.calls()}),
            (secrets, {"token_bytes": random.randbytes}),
            (Ed25519PrivateKey, {"generate": new_key}),
            (zmq, {"Context": SimpleNamespace(instance=lambda: self._links)}),
            (operator, {"listen": no_socket}),
            (logging.root, {"handlers": [self]}),
            # Limits are small, so that a short life passes them.
            (disk, {"SEGMENT_BYTES": random.choice((1, 8, 32)) << 10}),
            (vault, {"REMEMBERED_KEYS": 8, "REMEMBERED_PAYLOADS": 8}),
        ]
        for target, attributes in swaps:
            for name, value in attributes.items():
                stack.enter_context(mock.patch.object(target, name, value))
