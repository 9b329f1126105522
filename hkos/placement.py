"""The three modes. A mode is nothing but a table that places services in processes."""

from msgspec import Raw, Struct

from hkos.abi.policy import Policy

CORE = ("audit", "capabilities", "ledger", "admission")
FAST_PATH = ("gate", "inference", "context", "tools")


class Mode(Struct, frozen=True):
    processes: dict[str, tuple[str, ...]]
    """Most trusted first."""
    gate_checks: bool = True
    """Whether the gate checks capabilities from its own table, or must ask every time."""


MODES = {
    "hybrid": Mode({"core": CORE, "fastpath": FAST_PATH}),
    "macro": Mode({"kernel": CORE + FAST_PATH}),
    "micro": Mode({service: (service,) for service in CORE + FAST_PATH}, gate_checks=False),
}


class Boot(Struct, frozen=True):
    """What the supervisor tells a kernel process, on its standard input."""

    mode: str
    process: str
    home: str
    policy: Policy
    ready_fd: int
    fast_path: Raw
    """The fast path's own settings. They hold credentials, so the core is given none."""
