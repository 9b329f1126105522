"""One tool's long-lived sandbox, as the spawner sees it. Nothing that it sends is trusted."""

import asyncio
import os
import socket
import struct
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from itertools import count
from pathlib import Path
from subprocess import DEVNULL

from msgspec import MsgspecError, msgpack, structs

from hkos.abi.tools import Ready, Unstartable
from hkos_sandbox import _launch
from hkos_sandbox._census import INTERVAL_S, Family, Process, excess
from hkos_sandbox._orders import MAX_PACKET_BYTES, Born, Exited, Load, Report
from hkos_sandbox._plan import Plan, Refused, Tier
from hkos_sandbox._reaper import STOP
from hkos_sandbox._view import within
from hkos_sandbox._worker import Worker
from hkos_sandbox.profile import Profile, Tool

_MIN_START_S = 10
_IDLE_INTERVAL_S = 1
_MAX_UNBORN = 32  # well within what the line can queue
_CREDENTIALS = struct.Struct("iII")
_REPORT = msgpack.Decoder(Report)


class Sandbox:
    def __init__(self, tool: Tool, *, unconfined: bool) -> None:
        """Begin to start. Raises `Refused` or OSError if not even that can be done."""
        self._tool = tool
        self._loop = asyncio.get_running_loop()
        self._patience_s = max(tool.timeout_s, _MIN_START_S)
        self.death: str | None = None
        """Why the sandbox ended, once it has."""
        self.ready = Ready()
        self.loaded = asyncio.Event()
        self._busy = asyncio.Event()
        self._serials = count()
        self._workers: dict[int, Worker] = {}
        self._spare: Worker | None = None
        self._births = asyncio.Semaphore(_MAX_UNBORN)
        self._killed_groups: set[int] = set()

        profile, self._folder = _with_own_code(tool)
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._line.setblocking(False)
        with theirs:
            argv = (sys.executable, "-P", "-m", "hkos_sandbox._zygote", str(theirs.fileno()))
            plan = Plan(argv, profile, (theirs.fileno(),), unconfined, limited=False)
            self._keeper, channel = _launch.begin(plan, DEVNULL, DEVNULL, DEVNULL)
        self.life = asyncio.create_task(self._live(channel))
        """Done once every process of the sandbox is gone."""

    async def worker(self) -> Worker:
        """A sealed worker that waits for its arguments. Raises `Refused` if there can be none."""
        await self.loaded.wait()
        async with self._births:
            worker, self._spare = self._spare, None
            if self.death is None:
                if worker is None or worker.outcome.done():
                    worker = self._fork()
                self._busy.set()
                await worker.born
        if self.death is not None or worker is None:
            raise Refused(self.death)
        return worker

    def prepare(self) -> None:
        """Fork the next call's worker while nobody waits for it."""
        if self.death is None and self._spare is None:
            with suppress(OSError):  # the next call tries again, and reports it
                self._spare = self._fork()

    def stop(self, reason: str) -> None:
        if self.death is None:
            self.death = reason
            self._loop.remove_reader(self._line)
            self._line.close()
            self._keeper.send_signal(STOP)
            for worker in self._workers.values():
                worker.fail(reason)
            self.loaded.set()
            self._busy.set()

    async def _live(self, channel: socket.socket) -> None:
        late = f"the tool did not start within the time limit of {self._patience_s:g} s"
        deadline = self._loop.call_later(self._patience_s, self.stop, late)
        started = asyncio.create_task(self.loaded.wait())
        started.add_done_callback(lambda _: deadline.cancel())
        try:
            await self._load(channel)
            family = Family(self._keeper.pid)
            while self.death is None:
                await asyncio.sleep(INTERVAL_S)
                self._enforce(family.members())
                if started.done() and all(w is self._spare for w in self._workers.values()):
                    self._busy.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._busy.wait(), _IDLE_INTERVAL_S)
        except (Refused, OSError) as error:
            self.stop(str(error))
        finally:
            self.stop("the spawner is stopping")  # never leave a sandbox running unwatched
        while self._keeper.poll() is None:
            await asyncio.sleep(INTERVAL_S)

    async def _load(self, channel: socket.socket) -> None:
        answer = b""
        with channel:
            channel.setblocking(False)
            while data := await self._loop.sock_recv(channel, MAX_PACKET_BYTES):
                answer += data
        host, tool = _launch.confirm(answer), self._tool
        abi = 0 if host.tier is Tier.NONE else host.landlock_abi
        order = Load(tool.python, tool.command, self._folder, abi, host.seccomp)
        self._line.send(msgpack.encode(order))
        self._loop.add_reader(self._line, self._hear)

    def _fork(self) -> Worker:
        serial = next(self._serials)
        worker = self._workers[serial] = Worker(
            self._tool, lambda pipes: socket.send_fds(self._line, [b"%d" % serial], pipes)
        )
        deadline = self._loop.call_later(self._patience_s, self.stop, "the sandbox stopped forking")
        worker.born.add_done_callback(lambda _: deadline.cancel())
        worker.outcome.add_done_callback(lambda _: self._bury(serial))
        return worker

    def _bury(self, serial: int) -> None:
        self._killed_groups.add(self._workers.pop(serial).pid)

    def _hear(self) -> None:
        try:
            # There is room for the sender's identity, and none for descriptors.
            space = socket.CMSG_LEN(_CREDENTIALS.size)
            packet, ancillary, _, _ = self._line.recvmsg(MAX_PACKET_BYTES, space)
            report = _REPORT.decode(packet)
        except BlockingIOError:
            return
        except (OSError, MsgspecError, ValueError, RecursionError):
            report = Unstartable("the tool's sandbox died")
        match report:
            case Ready():
                self.ready = report
                self.loaded.set()
            case Unstartable(reason):
                self.stop(reason)
            case Born(serial) if serial in self._workers:
                self._workers[serial].adopt(_CREDENTIALS.unpack(ancillary[0][2])[0])
            case Exited(serial, code) if serial in self._workers:
                self._workers[serial].exited(code)

    def _enforce(self, processes: list[Process]) -> None:
        """Hold each call to the limits, and all else in the sandbox to the same limits again."""
        groups: dict[int, list[Process]] = {}
        for process in processes:
            if process.parent != self._keeper.pid:  # init is the launcher's, not the tool's
                groups.setdefault(process.group, []).append(process)
        for worker in self._workers.values():
            if limit := excess(groups.pop(worker.pid, []), self._tool.profile):
                worker.stop_at(limit)
        # The dying are left out, and so is a moment when a worker is still in the zygote's group.
        self._killed_groups &= groups.keys()
        if all(worker.born.done() for worker in self._workers.values()):
            rest = [each for group in groups.keys() - self._killed_groups for each in groups[group]]
            if limit := excess(rest, self._tool.profile):
                self.stop(f"the tool's sandbox was killed at {limit}")


def _with_own_code(tool: Tool) -> tuple[Profile, str]:
    """The profile with the tool's own module or program granted, and the module's folder."""
    profile, folder = tool.profile, tool.profile.cwd
    code: list[Path] = []
    if bool(tool.python) == bool(tool.command):
        raise Refused("a tool needs either `python` or `command`")
    if tool.python:
        module, _, function = tool.python.partition(":")
        if not all(map(str.isidentifier, [*module.split("."), *function.split(".")])):
            raise Refused(f"{tool.python!r} does not have the form module:function")
        folder, code = _find_module(module.partition(".")[0], profile.cwd)
    elif "/" in tool.command[0] and (program := Path(profile.cwd, tool.command[0])).is_file():
        code = [program]
    written = [Path(path).resolve() for path in profile.write]
    extra = [str(path) for path in code if not within(path.resolve(), written)]
    return structs.replace(profile, read=(*profile.read, *extra)), folder


def _find_module(name: str, cwd: str) -> tuple[str, list[Path]]:
    """The folder in which a module is found, and its file or package. This runs none of it."""
    own_path = sys.path if sys.flags.safe_path else sys.path[1:]
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, [cwd, *own_path])
    if spec is None:
        return cwd, []  # the import in the sandbox gives the error
    found = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
    return str(found.parent), [found] if os.access(found, os.F_OK) else []
