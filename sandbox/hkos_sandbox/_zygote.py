"""The program in a tool's sandbox: `python -m hkos_sandbox._zygote FD`.

It loads the tool once, and forks a worker for each call. It has run the tool's import, so nothing
depends on its honesty: the spawner enforces every limit from outside.
"""

import gc
import os
import select
import shutil
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from msgspec import msgpack

from hkos import wire
from hkos.abi.tools import Failed, Ready, Returned, Unstartable
from hkos_sandbox import _landlock, _linux, _reaper, _seccomp
from hkos_sandbox._function import Function, explain
from hkos_sandbox._orders import GO, MAX_PACKET_BYTES, Born, Exited, Load, Pipes, Report


class Zygote:
    def __init__(self, line: socket.socket) -> None:
        self.line = line
        self.order = msgpack.decode(line.recv(MAX_PACKET_BYTES), type=Load)
        self.function: Function | None = None
        self.filter = None
        if self.order.seccomp:
            guarded = _seccomp.signals_to(os.getpid(), os.getppid())
            self.filter = _seccomp.Compiled([*_seccomp.leaving_the_group(), *guarded])

    def load(self) -> Ready | Unstartable:
        if self.order.python is None:
            if shutil.which(name := self.order.command[0]):
                return Ready()
            return Unstartable(
                f"the program {name} was not found, or is not executable; name it by its path, "
                "or grant its folder and add that to PATH"
            )
        try:
            self.function = Function(self.order.python, self.order.folder)
            ready = self.function.describe()
            return ready if len(msgpack.encode(ready)) <= MAX_PACKET_BYTES else Ready()
        except BaseException as error:  # noqa: BLE001 (the tool's own code)
            return Unstartable(f"cannot load {self.order.python}: {explain(error)}")

    def serve(self) -> None:
        gc.freeze()  # or a collection in a worker would copy every page
        wakeups = _reaper.wakeups({signal.SIGCHLD})
        events = select.poll()
        for fd in (self.line.fileno(), wakeups[0]):
            events.register(fd, select.POLLIN)
        serials: dict[int, int] = {}
        while True:
            ready = dict(events.poll())
            if wakeups[0] in ready:
                os.read(wakeups[0], 4096)
                for pid, code in _reaper.reap().items():
                    if pid in serials:
                        self.report(Exited(serials.pop(pid), code))
            if self.line.fileno() in ready:
                serial, fds, _, _ = socket.recv_fds(self.line, 32, len(Pipes._fields))
                if not serial:
                    return
                if (pid := os.fork()) == 0:
                    self.work(int(serial), Pipes(*fds), wakeups)
                serials[pid] = int(serial)
                for fd in fds:
                    os.close(fd)

    def work(self, serial: int, pipes: Pipes, wakeups: tuple[int, int]) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # A function's result has a pipe of its own, so whatever it prints is mere diagnosis.
            os.dup2(pipes.stdin, 0)
            os.dup2(pipes.stderr if self.function else pipes.stdout, 1)
            os.dup2(pipes.stderr, 2)
            for fd in (*wakeups, pipes.stdin, pipes.stdout, pipes.stderr):
                os.close(fd)
            os.set_inheritable(pipes.verdict, False)
            self.seal()
            self.report(Born(serial))
            self.line.close()
            if os.read(0, len(GO)):
                worker, verdict = os.getpid(), self.run()
                if os.getpid() == worker:  # and not a child that the tool forked and let return
                    with os.fdopen(pipes.verdict, "wb") as sink:
                        sink.write(wire.frame(msgpack.encode(verdict)))
        except OSError as error:
            os.write(2, explain(error).encode())
        finally:
            os._exit(1)

    def seal(self) -> None:
        """Make the call one process group that nothing can leave, so that one signal ends it."""
        os.setpgid(0, 0)
        if self.order.landlock_abi >= _landlock.SCOPES_SIGNALS:
            _landlock.isolate()
        if self.filter:
            self.filter.load()

    def run(self) -> Returned | Failed:
        if self.function:
            with open(0, "rb", closefd=False) as source:
                return self.function.call(source.read())
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        command = self.order.command
        try:
            os.execvp(command[0], command)
        except OSError as error:
            return Failed(f"cannot run {command[0]}: {error.strerror}", began=False)

    def report(self, report: Report) -> None:
        self.line.send(msgpack.encode(report))


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    _linux.prctl(_linux.SET_DUMPABLE, 0)  # no call may read this process, or another's worker
    zygote = Zygote(socket.socket(fileno=fd))
    loaded = zygote.load()
    with suppress(OSError, ValueError):  # or every worker would print it again
        sys.stdout.flush()
    zygote.report(loaded)
    if isinstance(loaded, Ready):
        zygote.serve()


if __name__ == "__main__":
    main(int(sys.argv[1]))
