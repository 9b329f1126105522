"""Whether a kernel is running, and what it has published about itself."""

import fcntl
import os
import time

from msgspec import Struct, json
from msgspec.structs import replace

from hkos import lobby
from hkos.home import Home

RELOAD_SOCKET = "reload.sock"
"""Where the supervisor takes a new configuration, in the run folder."""


class Process(Struct, frozen=True):
    name: str
    pid: int
    restarts: int


class Status(Struct, frozen=True):
    serving: bool
    mode: str
    url: str
    socket: str
    home: str
    config: str | None
    pid: int
    """The supervisor's."""
    started_at: float
    processes: list[Process]
    helpers: list[Process]
    """The spawner, the engine workers, the reader and the witnesses' courier."""
    unconfined: bool = False
    """Whether programs may run on a host that has no sandbox."""
    observed: list[str] = []
    """The agents that are in observe mode. Other users are not told."""
    shared: bool = False
    """Whether other users can reach it."""
    hidden: list[str] = []
    """The folders of its witnesses and its archive, which no sandbox may reach."""
    restored: bool = False
    """Its log came from a backup, and effects wait for an operator."""


def lock(home: Home, name: str, *, wait_s: float, how: int = fcntl.LOCK_EX) -> int | None:
    """A descriptor that holds the lock, or None if another still does after `wait_s`."""
    flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW  # Root comes here in other users' folders.
    descriptor = os.open(home.run / f"{name}.lock", flags, 0o600)
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.005)


def is_free(home: Home, name: str, *, wait_s: float = 0) -> bool:
    descriptor = lock(home, name, wait_s=wait_s, how=fcntl.LOCK_SH)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def read(home: Home) -> Status | None:
    """None if no supervisor is running. A lock says so, since a killed one leaves its file."""
    try:
        if not lobby.serves(home.doors) if home.guest else is_free(home, "supervisor"):
            return None
        folder = home.doors if home.guest else home.run
        return json.decode((folder / "status.json").read_bytes(), type=Status)
    except FileNotFoundError:
        return None


def publish(home: Home, status: Status) -> None:
    copies = {home.doors: replace(status, observed=[])} if status.shared else {}
    for folder, copy in (copies | {home.run: status}).items():
        draft = folder / "status.new"
        draft.write_bytes(json.encode(copy))
        draft.chmod(0o644)
        draft.replace(folder / "status.json")
