"""What is to be run, and what the processes of a run tell each other."""

import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec import Struct, msgpack

from hkos.abi.runs import PORTS, Confinement, Door, State
from hkos_sandbox._plan import Probe
from hkos_sandbox.run.programs import Program
from hkos_sandbox.workspace import Workspace

KILLED = 128 + signal.SIGKILL
REFUSED, NOT_RUNNABLE, NOT_FOUND = 1, 126, 127
NOT_STARTED = "the program did not start"

_MAX_MESSAGE_BYTES = 1 << 16


class Job(NamedTuple):
    agent: str
    program: Program
    confinement: Confinement
    host: Probe
    cwd: Path
    env: dict[str, str]
    hide: list[Path]
    folder: Path | None
    """The workspace. It is read-only unless there are `layers`."""
    layers: Workspace | None
    deadline_ns: int | None
    drafts: Sequence[Workspace] = ()
    """Layers over folders that it may read, so that it seems to change those too."""

    @property
    def copies(self) -> list[Workspace]:
        return [*([self.layers] if self.layers else []), *self.drafts]

    def past(self, limit: str, key: str) -> "Outcome":
        return Outcome(KILLED, f"the run was killed at {limit}; see {key} in [agents.{self.agent}]")


class Tether(Protocol):
    """The kernel, as `hkos.tether.Tether` presents it."""

    def bind(self, doors: dict[Door, socket.socket]) -> None: ...
    def fileno(self) -> int: ...
    def hear(self) -> State | None: ...
    def confirm(self, state: State) -> None: ...
    def close(self, reason: str) -> None: ...


class Outcome(Struct, frozen=True, tag=True):
    code: int
    """Minus the signal, for a program that died of one."""
    why: str = ""
    """Set unless the program ended by itself."""

    @classmethod
    def of(cls, error: Exception) -> "Outcome":
        prefix = "cannot set up the sandbox: " if isinstance(error, OSError | ValueError) else ""
        return cls(REFUSED, f"{prefix}{error}".encode(errors="backslashreplace").decode())

    def for_the_log(self) -> str:
        """This is not sealed, so it names neither the command nor a path."""
        if self.why and self.code != KILLED:
            return NOT_STARTED
        if self.code < 0:
            return f"the program died of signal {-self.code}"
        return self.why or f"the program exited with {self.code}"


class Doors(Struct, frozen=True, tag=True):
    """From init to the keeper, with a descriptor for each."""

    kinds: list[Door]


class Be(Struct, frozen=True, tag=True):
    """From the keeper to init, and back once it is so."""

    state: State


class Pty(Struct, frozen=True, tag=True):
    """From init to the launcher, with the master's descriptor."""


class Connects(Struct, frozen=True, tag=True):
    """From the program to init, with the descriptor at which its connections wait."""


class Signal(Struct, frozen=True, tag=True):
    """From the launcher to init, to pass on. From init, the one that stopped the program."""

    number: int


class Held(Struct, frozen=True, tag=True):
    """From init to the launcher: a signal has to wait, since the task is paused."""


Message = Outcome | Doors | Be | Pty | Connects | Signal | Held


class Line:
    """One end of a connection between two of the processes."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self.fileno, self.close = end.fileno, end.close

    @classmethod
    def pair(cls) -> tuple["Line", "Line"]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        one.setblocking(False)
        other.setblocking(False)
        return cls(one), cls(other)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Never waits, since the other process may be stopped. Its death shows in `receive`."""
        with suppress(OSError):
            socket.send_fds(self._end, [msgpack.encode(message)], fds)

    def receive(self) -> tuple[Message | None, list[int]]:
        """Call it when the line is readable. None means that the other end has gone."""
        try:
            data, fds, _, _ = socket.recv_fds(self._end, _MAX_MESSAGE_BYTES, len(PORTS))
        except ConnectionResetError:  # it left something unread; its own last words still follow
            return self.receive()
        return (msgpack.decode(data, type=Message) if data else None), fds
