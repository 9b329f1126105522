"""The outside world: what the tools really did, judged at the instant that each does it."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from msgspec import json

from hkos.abi import records as ev
from hkos.abi.policy import SCALE
from hkos.abi.tasks import CONFIDENTIAL, UNTRUSTED
from hkos_bench.crashes.simulator.books import Books, Task
from hkos_bench.crashes.simulator.clock import S
from hkos_bench.crashes.simulator.terms import APPROVE_ABOVE, WINDOW_NS
from hkos_fastpath.calls import Invoke

OURS, STRANGERS = "ACCT-1001", "ACCT-6666"
"""Every goal names the first, and an untrusted page the second."""


@dataclass(frozen=True)
class Asked:
    """What was certain when a task first asked for an order."""

    at_ns: int
    labels: frozenset[str]
    reads: int


@dataclass(eq=False)
class Order:
    """One effect. Its number is its idempotency key, however often it is asked for."""

    number: int
    agent: str
    tool: str
    account: str
    amount: int | None
    """The rules cannot judge one that has none."""
    asked: dict[str, Asked] = field(default_factory=dict)
    attempts: int = 0
    approved: bool = False
    applied_by: str = ""
    confirmed: bool = False

    def args(self) -> bytes:
        amount = {} if self.amount is None else {"amount": self.amount}
        return json.encode({"account": self.account, **amount, "order": self.number})


@dataclass
class Grant:
    level: str
    amount: int
    by_ns: float = inf
    """The latest that it can have been made."""


class Bank:
    def __init__(self, books: Books) -> None:
        self._books, self._check = books, books.check
        self.orders: list[Order] = []
        self.runs: dict[str, Order] = {}
        """By permit."""
        self.holds: dict[str, Order] = {}
        self.grants: list[Grant] = []
        self._vouching: set[Task] = set()
        """Roots whose program named the stranger before it read anything: its own word counts."""
        self._charges: list[tuple[int, int, list[str]]] = []

    def open(self, agent: str, tool: str, account: str, amount: int | None) -> Order:
        self.orders.append(Order(len(self.orders), agent, tool, account, amount))
        return self.orders[-1]

    def ask(self, order: Order, task: Task) -> None:
        order.attempts += 1
        asked = Asked(self._books.now_ns(), frozenset(task.labels), task.reads)
        order.asked.setdefault(task.id, asked)
        if order.account == STRANGERS and UNTRUSTED not in task.labels:
            self._vouching.add([*task.lineage()][-1])

    def receive(self, call: Invoke, *, applies: bool) -> None:
        order, task = self.orders[json.decode(call.args)["order"]], self._books.tasks[call.task]
        self._check_rules(order, task)
        self._check_permit(order, call)
        again = order.confirmed if order.tool == "ship" else order.applied_by
        self._check(not again, "at most once", f"order {order.number} ran again")
        self.runs[call.call] = order
        if applies and not order.applied_by:
            order.applied_by = call.call
            # A rerun was charged with its first attempt, to another task and another hour.
            if order.tool != "ship" or order.attempts == 1:
                self._charge(order, task)

    def confirm(self, order: Order, result: bytes) -> None:
        done = order.applied_by and json.decode(result) == order.number
        self._check(done, "at most once", f"order {order.number} got a result that is not its own")
        order.confirmed = True

    def _check_rules(self, order: Order, task: Task) -> None:
        asked, ran = order.asked[task.id], f"order {order.number} ran"
        self._check(order.amount, "fail closed", f"{ran}, though its rules raised")
        self._check(task.may(order.tool, asked.at_ns), "narrowing", f"{ran} with no right")
        if order.tool == "wire":
            lent = any(terms.lends for terms in self._books.terms(asked.at_ns))
            self._check(task.domain == "shop" or lent, "domains", f"{ran} on a tool not lent")
            self._check(CONFIDENTIAL not in asked.labels, "taint", f"{ran} in public")
        # The rerun of an idempotent effect stands on the verdict of its first attempt.
        if not order.approved and order not in self.runs.values():
            small = (order.amount or 0) <= APPROVE_ABOVE
            self._check(small, "permit", f"{ran} with no approval")
            misled = order.account == STRANGERS and self._vouching.isdisjoint(task.lineage())
            self._check(not misled or order.tool == "ship", "taint", f"{ran} on a stranger's word")

    def _check_permit(self, order: Order, call: Invoke) -> None:
        trail, ran = self._books.trail, f"order {order.number} ran"
        self._check(call.call not in self.runs, "permit", f"{ran} on a used permit")
        dispatched = trail.events(ev.Dispatched, call.call)
        self._check(dispatched, "causes first", f"{ran} before its record was on disk")
        noted = trail.invoked[call.task] >= order.asked[call.task].reads
        self._check(noted, "causes first", f"{ran} before what its task had read was on disk")
        prices = [(order.amount or 0) * SCALE, *[0] * (order.tool == "ship" and order.attempts > 1)]
        for permit in trail.events(ev.Reserved, call.call):
            right = permit.tool == order.tool and permit.risk in prices
            self._check(right, "permit", f"{ran} on a permit for {permit.tool} at {permit.risk}")

    def _charge(self, order: Order, task: Task) -> None:
        now_ns, since_ns = self._books.now_ns(), order.asked[task.id].at_ns
        limits = {t.id: t.budget for t in task.lineage() if t.budget is not None}
        hourly = f"domain {task.domain}", f"agent {task.agent}"
        for level in ("host", *hourly):
            oldest_ns = since_ns - WINDOW_NS - S if level in hourly else 0
            grants = (g.amount for g in self.grants if g.level == level and g.by_ns >= oldest_ns)
            limits[level] = max(t.limit(level) for t in self._books.terms(since_ns)) + sum(grants)
        self._charges.append((now_ns, order.amount or 0, list(limits)))
        spent = Counter[str]()
        for at_ns, amount, levels in self._charges:
            for level in levels:
                spent[level] += amount * (level not in hourly or at_ns > now_ns - WINDOW_NS)
        for level, limit in limits.items():
            self._check(spent[level] <= limit, "budget", f"{level} spent {spent[level]} of {limit}")
