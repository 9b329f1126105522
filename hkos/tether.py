"""The launcher's end of a run (see `hkos.abi.runs`). It blocks, and has no thread of its own."""

import socket
from contextlib import suppress
from typing import cast

from msgspec import convert, json, msgpack

from hkos import operator
from hkos.abi import core
from hkos.abi.errors import KernelError, Unavailable
from hkos.abi.runs import MAX_GOAL_CHARS, Bind, Confinement, Door, State
from hkos.address import address
from hkos.home import Home

MAX_RECORDED_CHARS = 128 << 10


class Tether:
    def __init__(self, home: Home, agent: str, command: list[str], workspace: str | None) -> None:
        """Starts the task, or raises what the core answered."""
        words = [word.encode(errors="replace").decode() for word in (workspace or "", *command)]
        if sum(map(len, words)) + len(words) > MAX_RECORDED_CHARS:
            words = [words[0], " ".join(words[1:])[:MAX_RECORDED_CHARS], "(cut short)"]
        goal = json.encode({"workspace": words[0] or None, "command": words[1:]})
        self._goal = "\n".join(words[1:])[:MAX_GOAL_CHARS]
        self._home, self._link = home, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._key, self.task, confinement = operator.ask(home, core.Launch(agent, goal))
        self.confinement = convert(confinement, Confinement)

    def bind(self, doors: dict[Door, socket.socket]) -> None:
        """Hand the gate the program's doors. They are kept, for a gate that restarts."""
        self._doors = doors
        self._link.close()
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        message = msgpack.encode(Bind(self._key, self.task.id, list(doors), self._goal))
        try:
            with address(self._home.runs_socket) as name:
                self._link.connect(name)
            socket.send_fds(self._link, [message], [door.fileno() for door in doors.values()])
        except OSError:
            raise Unavailable("the kernel has stopped") from None

    def fileno(self) -> int:
        """When this is readable, call `hear`. That may change it."""
        return self._link.fileno()

    def hear(self) -> State | None:
        """Bring the processes into this state, then `confirm` it. None asks for nothing.

        Raises `Unavailable` once the kernel has stopped: nothing could pause or kill the run now.
        """
        with suppress(ConnectionError):
            if state := self._link.recv(16):
                return cast(State, state.decode())
        self.bind(self._doors)
        return None

    def confirm(self, state: State) -> None:
        with suppress(OSError):
            self._link.send(state.encode(), socket.MSG_NOSIGNAL)

    def close(self, reason: str) -> None:
        """End the task, if nobody else has. Call it once the processes are gone."""
        self.confirm("ended")
        with suppress(KernelError, OSError):
            operator.ask(self._home, core.End(self.task.id, reason))
        self._link.close()
