"""The policy as the core receives it: parsed, checked, and free of secrets."""

from typing import Any, Literal, TypeVar

from msgspec import Struct

T = TypeVar("T")

SCALE = 1_000_000
"""Risk is counted in millionths, so that sums are exact."""

Right = Literal["call", "infer", "read", "write", "connect"]
"""Call a tool, infer on a model, read or write a memory key, or reach a host by the proxy."""

Unit = Literal["risk", "tokens"]


class Limit(Struct, frozen=True, omit_defaults=True):
    amount: int | None = None
    """None is no limit. What is spent is counted all the same, since a limit may come later."""
    window_ns: int | None = None
    """None makes the amount a total."""


Limits = dict[str, Limit]
"""By level, widest first: `host`, `domain support`, `agent refunds`, `task t-1f3a…`."""


class AgentRule(Struct, frozen=True, omit_defaults=True):
    domain: str
    grants: dict[Right, list[str]]
    """Resource names. One that ends in `*` stands for all that begin like it."""
    limits: dict[Unit, Limits]
    priority: int
    context_tokens: int | None = None
    time_ns: int | None = None
    observe: bool = False
    """Its calls are judged and recorded, but only rights and budgets stop them."""
    confinement: dict[str, Any] = {}
    """A `hkos.abi.runs.Confinement`. The core passes it on unread."""


class ToolRule(Struct, frozen=True, omit_defaults=True):
    """Rules are CEL over `args`, in which every number is a double."""

    irreversible: bool
    risk: str | None = None
    deny_if: str | None = None
    approve_if: str | None = None
    public: bool = False
    idempotent: bool = False
    tracing: dict[str, Any] = {}
    """The part of its table by which the gate traces targets. The core records it unread."""


class Policy(Struct, frozen=True):
    agents: dict[str, AgentRule] = {}
    tools: dict[str, ToolRule] = {}
    hold_ns: int = 86_400 * 10**9
    owners: dict[str, list[str]] = {}
    """For tools that one domain owns: that domain, then those that it lends them to."""
    operators: list[int] = []
    """Unix users, by uid. Root and the kernel's own user are always among them."""
    users: dict[str, list[int]] = {}
    approvers: dict[str, list[int]] = {}

    def admits(self, uid: int | None, role: dict[str, list[int]], domain: str) -> bool:
        """Whether `uid` is an operator, or has `role` in `domain`. None is the kernel itself."""
        return uid is None or uid in self.operators or uid in role.get(domain, ())


def covers(pattern: str, resource: str) -> bool:
    return pattern == resource or (pattern[-1:] == "*" and resource.startswith(pattern[:-1]))


def closest(table: dict[str, T], name: str) -> T | None:
    """The entry for `name` itself, or else for the longest pattern that covers it."""
    best = (
        name if name in table else max((p for p in table if covers(p, name)), key=len, default="")
    )
    return table.get(best)


def show(amount: int, unit: Unit) -> str:
    """An amount as the operator wrote it."""
    whole, fraction = divmod(amount, SCALE if unit == "risk" else 1)
    return f"{whole}.{fraction:06}".rstrip("0").rstrip(".")
