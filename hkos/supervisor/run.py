"""Claims a state folder, runs a kernel in it, and stops it in good order."""

import asyncio
import logging
import os
import signal
import socket
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hkos.abi.errors import Unavailable
from hkos.home import Home
from hkos.lobby import READER_SOCKET
from hkos.supervisor import descriptors, doors, reloading, rounds, status, upkeep
from hkos.supervisor.keeper import STOP_S, Keeper
from hkos.supervisor.plan import Plan
from hkos_policies import people
from hkos_policies.problems import ConfigError
from hkos_policies.schema import Audit, Config


class Supervisor:
    """Making one does all that can fail for a plain reason, so that the user is told at once."""

    def __init__(
        self, home: Home, config: Config, path: Path | None, mode: str, unconfined: bool
    ) -> None:
        self._home, self._started_at = home, time.time()
        self._lock = _claim(home)
        self.notes = _open_log(home, config.audit)
        """What the operator should be told."""
        listeners, shared = {"http": doors.http(config)}, people.serves_others(config)
        doors.make(home, shared=shared)
        try:
            listeners["gate"] = doors.listen(home.gate_socket)
            listeners["runs"] = doors.listen(home.runs_socket, socket.SOCK_SEQPACKET)
            self._plan = Plan(home, config, path, mode, unconfined, listeners)
            self._groups = self._plan.kernel(), self._plan.helpers()
        except ConfigError:
            doors.remove(home)
            raise
        self._queries = doors.listen(home.doors / READER_SOCKET) if shared else None
        self._reloads = reloading.listen(home)
        self._kernel: list[Keeper] = []
        self._helpers: list[Keeper] = []

    async def run(self, on_serving: Callable[[status.Status], None]) -> bool:
        """Until a signal asks it to stop. False if the kernel never came to serve."""
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        stopping = asyncio.create_task(stop.wait())
        keep = self._home.run, self._lock, self._publish
        self._kernel = [Keeper(group, *keep) for group in self._groups[0]]
        starting = asyncio.create_task(self._started())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if serving := starting.done() and starting.result():
            self._helpers = [Keeper(group, *keep) for group in self._groups[1]]
            readers = [Keeper(self._plan.reader(self._queries), *keep)] if self._queries else []
            serve = reloading.Reloading(self._plan, self._kernel, self._helpers[0], *readers).serve
            self._helpers += readers
            door = await asyncio.start_server(serve, sock=self._reloads)
            on_serving(self._status())
            _tell_systemd(b"READY=1")
            stewarding = asyncio.create_task(rounds.keep(self._plan, self._publish))
            await stopping
            _tell_systemd(b"STOPPING=1")
            door.close()
            stewarding.cancel()
            await asyncio.wait([stewarding])
        # The fast path first: its last effects need the spawner, and its last records the core.
        for keeper in (*reversed(self._kernel), *self._helpers):
            await keeper.stop()
        doors.remove(self._home)
        return serving

    async def _started(self) -> bool:
        for first_start in asyncio.as_completed([keeper.first_start for keeper in self._kernel]):
            if not await first_start:
                return False
        return True

    def _status(self) -> status.Status:
        def processes(keepers: list[Keeper]) -> list[status.Process]:
            return [
                status.Process(n, p.pid, k.restarts) for k in keepers for n, p in k.running.items()
            ]

        host, port = self._plan.doors["http"].getsockname()[:2]
        return status.Status(
            serving=all(keeper.serving for keeper in self._kernel),
            mode=self._plan.mode,
            url=f"http://{f'[{host}]' if ':' in host else host}:{port}",
            socket=str(self._home.gate_socket.resolve()),
            home=str(self._home.root),
            config=str(self._plan.path) if self._plan.path else None,
            pid=os.getpid(),
            started_at=self._started_at,
            processes=processes(self._kernel),
            helpers=processes(self._helpers),
            unconfined=self._plan.unconfined,
            observed=[name for name, agent in self._plan.config.agents.items() if agent.observe],
            shared=self._queries is not None,
            hidden=self._plan.config.audit.folders,
            restored=(self._home.root / upkeep.RESTORED).exists(),
        )

    def _publish(self) -> None:
        try:
            status.publish(self._home, self._status())
        except OSError as error:
            logging.error("the status could not be written: %s", error)


def make_private(home: Home) -> None:
    shared = home.root.exists() and home.root.stat().st_mode & stat.S_ISVTX
    if shared or home.root in (Path.home(), *Path.home().parents):
        raise ConfigError(f"HKOS_HOME is {home.root}, and would be made private; name a new folder")
    os.umask(0o077)
    home.root.mkdir(parents=True, exist_ok=True)
    home.root.chmod(0o700)


def _claim(home: Home) -> int:
    """Returns the lock that the kernel's processes will share."""
    make_private(home)
    descriptors.raise_limit()
    for folder in (home.audit, home.payloads, home.keys, home.witness, home.snapshots, home.links):
        folder.mkdir(parents=True, exist_ok=True)
    if status.lock(home, "supervisor", wait_s=0.1) is None:
        raise Unavailable(f"a kernel is already running in {home.root}; see hkos status")
    (home.run / "status.json").unlink(missing_ok=True)
    if (lock := status.lock(home, "kernel", wait_s=STOP_S)) is None:
        raise Unavailable(f"processes of an earlier kernel still run in {home.root}; end them")
    upkeep.forget(home)
    return lock


def _open_log(home: Home, audit: Audit) -> list[str]:
    """Most starts need neither import, and are the quicker for it."""
    if (home.root / upkeep.SWAPPING).exists():
        raise Unavailable(upkeep.CUT_OFF)
    notes = []
    if audit.folders or (home.witness / "folders.json").exists():
        from hkos.supervisor.witnesses import admit

        notes = admit(home, audit)
    if not (home.witness / "checkpoint.json").exists():
        from hkos.supervisor.founding import found

        found(home)
    return notes


def _tell_systemd(news: bytes) -> None:
    """As sd_notify(3) does."""
    if name := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line, suppress(OSError):
            line.sendto(news, f"\0{name[1:]}" if name.startswith("@") else name)
