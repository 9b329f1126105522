"""The agents' half of the workload. Each makes syscalls at the real gate, and books the answers."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from msgspec import json

from hkos.abi import core, syscalls
from hkos.abi import records as ev
from hkos.abi.chat import Prompt
from hkos.abi.errors import ApprovalPending, Denied, Invalid, KernelError
from hkos.abi.pages import Page
from hkos.abi.syscalls.memory import MemDelete, MemPut
from hkos.abi.tasks import CONFIDENTIAL, UNTRUSTED
from hkos_bench.crashes.simulator.bank import OURS, STRANGERS, Bank, Order
from hkos_bench.crashes.simulator.books import EVERYTHING, FLEETING, Books, Task, Write
from hkos_bench.crashes.simulator.clock import US
from hkos_bench.crashes.simulator.host import Host, Place
from hkos_bench.crashes.simulator.terms import DOMAINS, TOOLS
from hkos_fastpath import calls
from hkos_fastpath.gate import namespaces
from hkos_fastpath.gate.sessions import Session

R = TypeVar("R")

KEYS = ("shared/1", "shared/2", "own/1", "own/2")


@dataclass
class Agent:
    """One program, which holds one tree of tasks at a time."""

    name: str
    host: Host
    books: Books
    bank: Bank
    counts: Counter[str]
    _key: str = ""
    _connection: tuple[Place, Session] | None = None
    _tasks: list[Task] = field(default_factory=list)
    _marks: list[tuple[str, frozenset[str]]] = field(default_factory=list)
    """Each checkpoint, with the labels that it must carry. Its state is its place here."""

    def __post_init__(self) -> None:
        self._random = self.host.clock.random

    async def work(self) -> None:
        moves: dict[Callable[[Task], Awaitable[None]], int] = {self._pay: 10, self._retry: 8}
        moves |= {self._write: 5, self._read: 5, self._swap: 3, self._look: 2, self._infer: 2}
        moves |= {self._fork: 3, self._exit: 3, self._mark: 1, self._restore: 1, self._forge: 1}
        moves |= {self._flit: 5, self._scribble: 1}
        while True:
            await self.host.clock.pause(200 * US)
            with suppress(KernelError):
                await self._connect()
                (move,) = self._random.choices(list(moves), list(moves.values()))
                await move(self._random.choice(self._tasks))

    async def read_everything(self) -> None:
        await self._connect()
        for key in (*KEYS, FLEETING):
            await self._get(self._tasks[0], key)

    async def _connect(self) -> None:
        if not self._key:
            self._key = await self.host.order(core.CreateKey(self.name))
        if not (self._connection and self._connection[0].process.alive):
            self._connection = await self.host.place("gate"), Session()
            for task in self._tasks:
                task.reads = 0
        if not self._connection[1].key:
            try:
                await self._call(None, syscalls.Login(self._key, [t.id for t in self._tasks]))
            except Denied:
                self._key = ""
                raise
        self._tasks = [task for task in self._tasks if task.id in self._connection[1].tasks]
        if not self._tasks:
            await self._fork(None)

    async def _call(self, task: Task | None, call: syscalls.Syscall[R]) -> R:
        assert self._connection
        place, session = self._connection
        assert place.gate
        enter = partial(place.gate.syscall, session, task.id if task else "", call)
        answer: R = await self.host.ask(place.process, enter)
        self.counts[f"answered_{syscalls.NAMES[type(call)]}"] += 1
        return answer

    async def _fork(self, parent: Task | None) -> None:
        draw, rights = self._random, parent.rights if parent else {*TOOLS, "write"}
        tools = draw.sample(TOOLS, 3) if parent and draw.random() < 0.6 else None
        writes: list[str] | None = [] if parent and draw.random() < 0.2 else None
        if tools is not None:
            rights = {*tools} | (rights & {"write"})
        rights, budget = (
            rights - ({"write"} if writes == [] else set()),
            draw.choice((None, 40, 90)),
        )
        kind, goal = syscalls.Fork if parent else syscalls.CtxAlloc, f"Pay {OURS}."
        try:
            started = await self._call(parent, kind(goal, tools, writes=writes, risk_budget=budget))
        except Denied:
            if not parent:  # Its key was revoked.
                self._key, self._connection = "", None
            raise
        labels = parent.labels if parent else set()
        self._tasks.append(Task(started.task, self.name, parent, rights, budget, labels))
        self.books.started(self._tasks[-1])

    async def _exit(self, task: Task) -> None:
        await self._call(task, syscalls.Exit())
        task.lost.setdefault(EVERYTHING, self.books.now_ns())

    async def _pay(self, task: Task) -> None:
        """Sometimes several at once, to race for one budget."""
        draw, orders = self._random, []
        for _ in range(draw.choice((1, 1, 3))):
            tool = draw.choice(("pay", "pay", "ship", "wire"))
            account = STRANGERS if draw.random() < 0.2 else OURS
            amount = None if draw.random() < 0.05 else draw.randint(1, 60)
            orders.append(self.bank.open(self.name, tool, account, amount))
        await asyncio.gather(*(self._commit(task, order) for order in orders))

    async def _retry(self, task: Task) -> None:
        """One of this agent's, though another task, of another program, may have it under way."""
        mine = [order for order in self.bank.orders if order.agent == self.name]
        waiting = [order for order in mine if order.approved and not order.confirmed]
        ran = [order for order in self.bank.runs.values() if order.agent == self.name]
        if orders := self._random.choice((mine[-4:], waiting[-2:], ran[-4:], ran)):
            await self._commit(task, self._random.choice(orders))

    async def _commit(self, task: Task, order: Order) -> None:
        self.bank.ask(order, task)
        call = syscalls.IrrevCommit(order.tool, order.args(), str(order.number))
        with suppress(KernelError):
            try:
                self.bank.confirm(order, await self._call(task, call))
            except ApprovalPending as held:
                self.bank.holds[held.id] = order

    async def _forge(self, task: Task) -> None:
        """Play a faulty fast path, which uses a permit for other arguments and then twice."""
        place, id = await self.host.place("tools"), f"c-forged-{self.books.now_ns()}"

        async def granted(kind: type[core.Reserve], amount: int) -> bool:
            with suppress(KernelError):
                await place.router.call(kind(id, task.id, "pay", json.encode({"amount": amount})))
                return True
            return False

        async def misuse() -> None:
            if await granted(core.Reserve, 1):
                bound = not await granted(core.Dispatch, 2)
                self.books.check(bound, "permit", f"{id} was good for other arguments")
                twice = await granted(core.Dispatch, 1) and await granted(core.Dispatch, 1)
                self.books.check(not twice, "permit", f"{id} was good twice")
            await place.router.call(core.Settle(id, "not_applied", b"null"))

        await self.host.ask(place.process, misuse)

    async def _look(self, task: Task) -> None:
        tool = self._random.choice(("fetch", "fetch", "peek"))
        await self._call(task, syscalls.ToolInvoke(tool, b"{}"))
        task.reads += 1
        task.labels.add(UNTRUSTED if tool == "fetch" else CONFIDENTIAL)

    async def _infer(self, task: Task) -> None:
        most = self._random.randint(1, 900)
        prompt = Prompt([{"role": "user", "content": "Go on."}], max_tokens=most)
        reply = await self._call(task, syscalls.LlmInfer(prompt))
        self.books.inferred(task, reply.usage.total_tokens)

    async def _write(self, task: Task) -> None:
        await self._put(task, self._random.choice(KEYS), None)

    async def _swap(self, task: Task) -> None:
        await self._put(task, key := self._random.choice(KEYS), await self._get(task, key))

    async def _read(self, task: Task) -> None:
        key, domains = self._random.choice(KEYS), [*DOMAINS.values()]
        await self._get(task, key, self._random.choice(domains) if "shared" in key else None)

    async def _flit(self, task: Task) -> None:
        key, since_ns = f"{task.domain}/{FLEETING}", self.books.now_ns()
        if (luck := self._random.random()) < 0.8:
            await self._put(task, FLEETING, None, 0.005 if luck < 0.2 else None)
        else:
            gone = json.decode(await self._call(task, MemDelete(FLEETING)), type=Page)
            self.books.wrote(task, Write(key, frozenset(), gone.version), None, since_ns)
        await self._get(task, FLEETING)

    async def _scribble(self, task: Task) -> None:
        """As a context does. The trail checks that the key ends with its tree."""
        place, (*_, root) = await self.host.place("gate"), task.lineage()
        write = core.Write(f"c-scratch-{self.books.now_ns()}", task.id, f"~{root.id}/1", b"0")
        await self.host.ask(place.process, partial(place.router.call, calls.Put(write)))

    async def _put(
        self, task: Task, key: str, if_version: int | None, ttl: float | None = None
    ) -> None:
        write = Write(namespaces.exact(task.domain, self.name, key), frozenset(task.labels))
        value, since_ns = json.encode(len(self.books.writes)), self.books.now_ns()
        self.books.writes.append(write)
        if ttl:
            page = json.decode(
                await self._call(task, MemPut(key=key, value=value, ttl=ttl)), type=Page
            )
            write.version, write.expires_ns = page.version, page.expires_ns or 0
        else:
            write.version = await self._call(task, syscalls.MemWrite(key, value, if_version))
        self.books.wrote(task, write, if_version, since_ns)

    async def _get(self, task: Task, key: str, domain: str | None = None) -> int:
        name = namespaces.exact(task.domain, self.name, key, domain)
        least, since_ns = max(self.books.versions[name]), self.books.now_ns()
        try:
            got = await self._call(task, syscalls.MemRead(key, domain))
        except Invalid as error:
            self.books.check(False, "erasure", f"{name} cannot be read: {error}")
            raise
        self.books.read(task, name, got, least, since_ns)
        return got.version

    async def _mark(self, task: Task) -> None:
        labels = frozenset(task.labels)
        id = await self._call(task, syscalls.Checkpoint(json.encode(len(self._marks))))
        self.books.acknowledged(self.books.trail.events(ev.Checkpointed, id), f"checkpoint {id}")
        self._marks.append((id, labels))

    async def _restore(self, task: Task) -> None:
        if self._marks:
            id, labels = self._marks[number := self._random.randrange(len(self._marks))]
            self.books.restoring.add(namespaces.own(task.domain, self.name))
            same = json.decode(await self._call(task, syscalls.Restore(id))) == number
            self.books.check(same, "acknowledged is durable", f"checkpoint {id} has changed")
            task.labels |= labels
