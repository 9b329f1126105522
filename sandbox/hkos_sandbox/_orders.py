"""What the spawner and a tool's zygote say to each other, one msgpack packet at a time."""

from typing import NamedTuple

from msgspec import Struct

from hkos.abi.tools import Ready, Unstartable

MAX_PACKET_BYTES = 1 << 16
GO = b"."
"""Precedes the arguments on a worker's standard input. Without it the worker runs nothing."""


class Load(Struct, frozen=True):
    """The first order: all that a sandbox knows of the policy."""

    python: str | None
    command: tuple[str, ...]
    folder: str
    """The entry of the module path that holds the Python tool."""
    landlock_abi: int
    seccomp: bool


class Pipes(NamedTuple):
    """Every later order is a serial number, with the worker's ends of these."""

    stdin: int
    stdout: int
    stderr: int
    verdict: int
    """Takes one frame, `Returned` or `Failed`. A command that starts closes it unused."""


class Born(Struct, frozen=True, tag=True):
    """From a worker, once sealed. The kernel attaches its pid, which it therefore cannot forge."""

    serial: int


class Exited(Struct, frozen=True, tag=True):
    serial: int
    code: int


Report = Ready | Unstartable | Born | Exited
