"""A task and its capabilities. The core and the gate judge a call by the same code."""

from collections.abc import Iterable

from msgspec import Struct

from hkos.abi.errors import Denied, OverBudget, Refusal, Unavailable
from hkos.abi.policy import Limits, Right, Unit

UNTRUSTED, CONFIDENTIAL = "untrusted", "confidential"

PAUSED = "paused"
"""The `id` of the `Unavailable` that a paused task gets in place of a tool."""

AT_MCP = "calls at /mcp"
"""The goal of the task that takes a key's calls there, when they name no task of their own."""

Labels = dict[str, str]
"""Each label, such as `untrusted`, with the call that brought it in."""


class Capability(Struct, frozen=True, omit_defaults=True):
    """Its subject is the task that holds it, and it expires at that task's deadline."""

    id: str
    right: Right
    resource: str
    parent: str = ""
    """The capability that it was narrowed from. Empty if it came from the policy."""


class Task(Struct, frozen=True, omit_defaults=True):
    id: str
    agent: str
    domain: str
    key: str
    """The id of the API key that started its root."""
    slot: int
    """Which key in the key store seals its payloads."""
    priority: int
    capabilities: list[Capability]
    limits: dict[Unit, Limits]
    ancestors: list[str] = []
    context_tokens: int | None = None
    deadline_ns: int | None = None
    labels: Labels = {}
    paused: bool = False
    confined: bool = False
    """Whether its tree is a run, whose processes a launcher stands over."""

    @property
    def root(self) -> str:
        return self.ancestors[0] if self.ancestors else self.id

    @property
    def scratch(self) -> str:
        """How the memory keys begin that are its tree's alone, and end with it."""
        return f"~{self.root}/"


class Rights:
    """One task's capabilities, indexed. A check costs the same however many tasks there are."""

    def __init__(self, capabilities: Iterable[Capability]) -> None:
        self._named = {(held.right, held.resource): held for held in capabilities}
        self._stems = sorted({len(name) - 1 for _, name in self._named if name[-1:] == "*"})

    def find(self, right: Right, resource: str) -> Capability | None:
        if held := self._named.get((right, resource)):
            return held
        for length in self._stems:
            if held := self._named.get((right, f"{resource[:length]}*")):
                return held
        return None


def check(
    task: Task, rights: Rights, need: tuple[Right, str] | None, *, now_ns: int
) -> Refusal | None:
    """Why `task` may not do this now, if it may not. With no `need`, only that it has time."""
    if task.deadline_ns is not None and now_ns >= task.deadline_ns:
        return out_of_time(task.id)
    if need and not (
        rights.find(*need) or (need[0] in ("read", "write") and need[1].startswith(task.scratch))
    ):
        return Denied.because(
            f'task {task.id} of agent "{task.agent}" has no right to {need[0]} "{need[1]}";'
            f" see hkos ps {task.id}, and [agents.{task.agent}] in the configuration"
        )
    if task.paused and need and need[0] == "call":
        return Unavailable.because(f"task {task.id} is paused; see hkos resume", PAUSED)
    return None


def out_of_time(task: str) -> Refusal:
    return OverBudget.because(f"task {task} has used up its time budget; start a new task")


def gone(task: str) -> Refusal:
    return Denied.because(f"task {task} has ended or was revoked; start a new task")
