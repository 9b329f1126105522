"""One tool's long-lived sandbox, as the spawner sees it. Nothing that it sends is trusted."""

import asyncio
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from subprocess import DEVNULL

from msgspec import MsgspecError, json, msgpack, structs

from hkos import python, wire
from hkos.abi.tools import Ready, Unstartable
from hkos_sandbox import _launch
from hkos_sandbox._census import INTERVAL_S, Family, Process, excess
from hkos_sandbox._orders import MAX_PACKET_BYTES, REAP, Born, Exited, Load, Report
from hkos_sandbox._outfit import outfit
from hkos_sandbox._outlet import Outlet
from hkos_sandbox._plan import Refused, Tier
from hkos_sandbox._reaper import STOP
from hkos_sandbox._redaction import Redactor
from hkos_sandbox._worker import Worker
from hkos_sandbox.profile import SpawnerSpec, Tool

_MIN_START_S = 10
_IDLE_INTERVAL_S = 1
_MAX_UNBORN = 32  # well within what the line can queue
_SPARES = 2
"""Forked ahead, so that even calls that follow closely wait for no fork."""
_CREDENTIALS = struct.Struct("iII")
_REPORT = msgpack.Decoder(Report)


class Sandbox:
    def __init__(self, tool: Tool, spec: SpawnerSpec, outlet: Outlet) -> None:
        """Begin to start. Raises `Refused` or OSError if not even that can be done."""
        self.tool, self.redactor = tool, Redactor(tool.secrets)
        self._outlet, self._warm_life_s = outlet, spec.warm_life_s
        self._loop = asyncio.get_running_loop()
        self._patience_s = max(tool.timeout_s, _MIN_START_S)
        self.death: str | None = None
        """Why the sandbox ended, once it has."""
        self.greeting = b""
        """The frame that says `Ready`."""
        self.loaded = asyncio.Event()
        self._busy = asyncio.Event()
        self._serials = count()
        self._workers: dict[int, Worker] = {}
        self._idle: dict[Worker, float] = {}
        """Each with the time since which it has waited, the earliest first."""
        self._births = asyncio.Semaphore(_MAX_UNBORN)
        self._killed_groups: set[int] = set()
        self._counted_at = 0.0

        plan, self._folder = outfit(tool, unconfined=spec.unconfined)
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._line.setblocking(False)
        with theirs:
            argv = tuple(python.module("hkos_sandbox._zygote", str(theirs.fileno())))
            plan = structs.replace(plan, argv=argv, pass_fds=(theirs.fileno(),), limited=False)
            self._keeper, channel = _launch.begin(plan, DEVNULL, DEVNULL, DEVNULL)
        self.life = asyncio.create_task(self._live(channel))
        """Done once every process of the sandbox is gone."""

    async def take(self) -> Worker:
        """A sealed worker that waits for its arguments. Raises `Refused` if there can be none."""
        await self.loaded.wait()
        async with self._births:
            if self.death is not None:
                raise Refused(self.death)
            # Of warm workers the latest is taken, so that those that a burst left grow old.
            worker = next(reversed(self._idle) if self.tool.warm else iter(self._idle), None)
            worker = worker or self._fork()
            self._idle.pop(worker, None)
            self._busy.set()
            await worker.born
        if worker.death is not None:
            raise Refused(worker.death)
        return worker

    def give_back(self, worker: Worker) -> None:
        """One that lives is warm, or was never sent arguments."""
        if worker.death is None and (self.tool.warm or len(self._idle) < _SPARES):
            self._idle[worker] = self._loop.time()
        else:
            worker.fail("the caller hung up")
        with suppress(OSError):  # the next call tries again, and reports it
            while self.death is None and len(self._idle) < (1 if self.tool.warm else _SPARES):
                self._idle[self._fork()] = self._loop.time()

    def stop(self, reason: str) -> None:
        if self.death is None:
            self.death = reason
            self._loop.remove_reader(self._line.fileno())
            self._line.close()
            self._outlet.close()
            self._keeper.send_signal(STOP)
            for worker in list(self._workers.values()):
                worker.fail(reason)
            self.loaded.set()
            self._busy.set()

    def order_fork(self, serial: int, fds: Sequence[int]) -> None:
        socket.send_fds(self._line, [b"%d" % serial], fds)

    def order_reaping(self) -> None:
        with suppress(OSError):  # any order that fills the line has the same effect
            self._line.send(REAP)

    def bury(self, worker: Worker) -> None:
        del self._workers[worker.serial]
        self._idle.pop(worker, None)
        self._killed_groups.add(worker.pid)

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
                if self._needs_census():
                    self._counted_at = self._loop.time()
                    self._enforce(family.members())
                    self._tidy()
                if started.done() and len(self._workers) == len(self._idle):
                    self._busy.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._busy.wait(), _IDLE_INTERVAL_S)
        except (Refused, OSError) as error:
            self.stop(str(error))
        finally:
            self.stop("the spawner is stopping")  # never leave a sandbox running unwatched
            self._outlet.close()
        while self._keeper.poll() is None:
            await asyncio.sleep(INTERVAL_S)

    async def _load(self, channel: socket.socket) -> None:
        tool = self.tool
        host = await self._outlet.attach(channel, networked=bool(tool.hosts))
        abi = 0 if host.tier is Tier.NONE else host.landlock_abi
        order = Load(tool.python, tool.command, self._folder, abi, host.seccomp, tool.warm)
        self._line.send(msgpack.encode(order))
        self._loop.add_reader(self._line.fileno(), self._hear)

    def _fork(self) -> Worker:
        serial = next(self._serials)
        worker = self._workers[serial] = Worker(self, serial)
        deadline = self._loop.call_later(self._patience_s, self.stop, "the sandbox stopped forking")
        worker.born.add_done_callback(lambda _: deadline.cancel())
        return worker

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
            case Born(serial) if serial in self._workers:
                self._workers[serial].adopt(_CREDENTIALS.unpack(ancillary[0][2])[0])
            case Exited(serial, code) if serial in self._workers:
                self._workers[serial].exited(code)
            case Ready():
                self.greeting = wire.frame(msgpack.encode(self._redacted(report)))
                self.loaded.set()
            case Unstartable(reason):
                self.stop(self.redactor.reason(reason))

    def _redacted(self, ready: Ready) -> Ready:
        """A parameter's default may well be a secret."""
        try:
            return json.decode(self.redactor.json(json.encode(ready)), type=Ready)
        except (MsgspecError, TypeError, ValueError, RecursionError):
            return Ready()

    def _needs_census(self) -> bool:
        """A census is dear, and tells nothing of calls that are over before the next."""
        now = self._loop.time()
        if self.tool.warm or not self.loaded.is_set() or now - self._counted_at >= _IDLE_INTERVAL_S:
            return True
        return any(each.called_at < now - INTERVAL_S / 2 for each in self._workers.values())

    def _enforce(self, processes: list[Process]) -> None:
        """Hold each call to the limits, and all else in the sandbox to the same limits again."""
        groups: dict[int, list[Process]] = {}
        for process in processes:
            if process.parent != self._keeper.pid:  # init is the launcher's, not the tool's
                groups.setdefault(process.group, []).append(process)
        self._killed_groups &= groups.keys()
        for worker in list(self._workers.values()):
            if limit := excess(groups.pop(worker.pid, []), self.tool.profile):
                worker.stop_at(limit)
        # The dying are left out, and so is a moment when a worker is still in the zygote's group.
        if all(worker.born.done() for worker in self._workers.values()):
            rest = [each for group in groups.keys() - self._killed_groups for each in groups[group]]
            if limit := excess(rest, self.tool.profile):
                self.stop(f"the tool's sandbox was killed at {limit}")

    def _tidy(self) -> None:
        if self.tool.warm:
            horizon = self._loop.time() - self._warm_life_s
            for worker in [each for each, since in self._idle.items() if since < horizon]:
                worker.fail("it was idle")
        # The zygote reaps only when it is spoken to. A worker may also have died unborn.
        if self._killed_groups or not all(each.born.done() for each in self._workers.values()):
            self.order_reaping()
