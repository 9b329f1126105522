"""A broken promise, under the name that the design gives it."""

from typing import Literal

Invariant = Literal[
    "budget",
    "permit",
    "at most once",
    "causes first",
    "acknowledged is durable",
    "narrowing",
    "domains",
    "taint",
    "fail closed",
]
Promise = Invariant | Literal["the log verifies", "snapshots agree", "erasure", "recovery"]


class Violations:
    """They are kept and not raised, since a check may run inside the code that it judges."""

    def __init__(self) -> None:
        self.found: list[tuple[str, str]] = []

    def check(self, holds: object, promise: Promise, what: str) -> None:
        if not holds:
            self.found.append((promise, what))
