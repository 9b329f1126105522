"""A call that has passed the gate's check."""

import math
import time
from dataclasses import dataclass, field
from typing import Protocol

from hkos.abi.tasks import Task
from hkos_fastpath.gate.sessions import Session


class Emit(Protocol):
    """Takes a part of an answer, ahead of the whole."""

    def __call__(self, text: str, reasoning: str = "") -> None: ...


def ignore(text: str, reasoning: str = "") -> None:
    """For a caller that wants only the whole."""


@dataclass(slots=True)
class Entered:
    id: str
    session: Session
    task: Task
    """Whose rights and budgets it uses."""
    author: Task
    """Whose records they are: the same task, or a guest that the core has not heard of."""
    resource: str
    emit: Emit
    begun: bool = False
    """Whether part of an answer has been sent or judged, or a provider may have acted on it."""
    since: float = field(default_factory=lambda: time.monotonic())

    @property
    def took_ms(self) -> int:
        return math.ceil((time.monotonic() - self.since) * 1000)
