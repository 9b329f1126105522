"""One call to a sandboxed tool.

The fast path dials the spawner with `Open`. The sandbox answers `Ready` or `Unstartable`. Only
after `Ready` does the fast path send the arguments, as one frame of JSON, so a tool that cannot
start has certainly had no effect. The sandbox then answers `Returned` or `Failed`. Hanging up
kills the call. All that comes back is untrusted.
"""

from typing import Any

from msgspec import Struct


class Open(Struct, frozen=True):
    domain: str
    tool: str


class Ready(Struct, frozen=True, tag=True):
    """For a Python function, its docstring and a JSON Schema of its signature."""

    description: str = ""
    parameters: dict[str, Any] | None = None


class Unstartable(Struct, frozen=True, tag=True):
    reason: str


class Returned(Struct, frozen=True, tag=True):
    json: bytes


class Failed(Struct, frozen=True, tag=True):
    reason: str
    began: bool = True
    """False when the tool's own code was never entered, as when the arguments do not fit."""
