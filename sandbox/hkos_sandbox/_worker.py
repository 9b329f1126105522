"""One call, as the spawner sees it: a process group in a sandbox, and four pipes to it."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil
from msgspec import MsgspecError, json, msgpack

from hkos import wire
from hkos.abi.errors import Invalid
from hkos.abi.tools import Failed, Returned
from hkos_sandbox._orders import GO, Pipes
from hkos_sandbox.profile import Tool

_TAIL_BYTES = 2000
_CHUNK_BYTES = 1 << 20  # the most that a pipe holds
_ENVELOPE_BYTES = 16 << 10  # room for a verdict's tag, or for a failure's reason
_VERDICT = msgpack.Decoder(Returned | Failed)


class Worker:
    """It is forked ahead of its call, and waits for `run`. However it ends, `finish` is the way."""

    def __init__(self, tool: Tool, fork: Callable[[Pipes], object]) -> None:
        self._tool = tool
        self._loop = asyncio.get_running_loop()
        self._limit_bytes = min(tool.max_output_bytes, wire.MAX_FRAME_BYTES - _ENVELOPE_BYTES)
        self.pid = 0
        self.born: asyncio.Future[None] = self._loop.create_future()
        """Done once the worker is sealed, or has ended."""
        self.outcome: asyncio.Future[Returned | Failed] = self._loop.create_future()
        self._began = False
        self._stdout = bytearray()
        self._stderr = b""
        self._verdict = wire.Frames(self._limit_bytes + _ENVELOPE_BYTES)
        with ExitStack() as ours, ExitStack() as theirs:
            ends = []
            for name in Pipes._fields:
                near, far = reversed(os.pipe()) if name == "stdin" else os.pipe()
                ours.callback(os.close, near)
                theirs.callback(os.close, far)
                os.set_blocking(near, False)
                ends.append((near, far))
            fork(Pipes(*(far for _, far in ends)))
            ours.pop_all()
        self._pipes = pipes = Pipes(*(near for near, _ in ends))
        self._open = set(pipes)
        self._sinks = {pipes.verdict: self._take_verdict, pipes.stderr: self._take_stderr}
        if not tool.python:
            self._sinks[pipes.stdout] = self._take_stdout
        for fd in self._sinks:
            self._loop.add_reader(fd, self._read, fd)

    def adopt(self, pid: int) -> None:
        if not self.born.done():
            with suppress(ProcessLookupError):  # its exit is about to be reported
                self._pidfd = os.pidfd_open(pid)
                self.pid = pid
                self.born.set_result(None)

    async def run(self, arguments: bytes) -> Returned | Failed:
        if not self.outcome.done():
            self._began = True
            self._write(memoryview(GO + arguments))
        limit = f"the time limit of {self._tool.timeout_s:g} s"
        timer = self._loop.call_later(self._tool.timeout_s, self.stop_at, limit)
        try:
            return await asyncio.shield(self.outcome)
        finally:
            timer.cancel()

    def exited(self, code: int) -> None:
        for fd in self._sinks:
            if fd in self._open:
                self._read(fd)
        result, declined = _parse(bytes(self._stdout))
        if not self._tool.python and (code == 0 or declined):
            self._return(result)
            return
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
        tail = self._stderr.decode(errors="replace").strip()
        self.fail(f"the tool {how}: {tail}" if tail else f"the tool {how}")

    def stop_at(self, limit: str) -> None:
        self.fail(f"the tool was killed at {limit}")

    def fail(self, reason: str) -> None:
        self.finish(Failed(reason, began=self._began))

    def finish(self, outcome: Returned | Failed) -> None:
        if self.outcome.done():
            return
        self.outcome.set_result(outcome)
        if self.pid:
            self._kill()
        elif not self.born.done():
            self.born.set_result(None)
        for fd in list(self._open):
            self._close(fd)

    def _kill(self) -> None:
        try:
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        except ProcessLookupError:
            # A pid is reused only once its group is empty, and it is then a stranger's.
            if psutil.pid_exists(self.pid):
                return
        finally:
            os.close(self._pidfd)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def _write(self, rest: memoryview) -> None:
        try:
            rest = rest[os.write(self._pipes.stdin, rest) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # a command need not read its arguments
            rest = rest[:0]
        if rest:
            self._loop.add_writer(self._pipes.stdin, self._write, rest)
        else:
            self._close(self._pipes.stdin)

    def _read(self, fd: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(fd, _CHUNK_BYTES):
                self._sinks[fd](data)
            else:
                self._close(fd)

    def _close(self, fd: int) -> None:
        self._open.remove(fd)
        (self._loop.remove_reader if fd in self._sinks else self._loop.remove_writer)(fd)
        os.close(fd)

    def _take_stdout(self, data: bytes) -> None:
        self._stdout += data
        if len(self._stdout) > self._limit_bytes:
            self._overflow()

    def _take_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_TAIL_BYTES:]

    def _take_verdict(self, data: bytes) -> None:
        try:
            verdict = next(map(_VERDICT.decode, self._verdict.feed(data)), None)
        except Invalid:
            self._overflow()
        except (MsgspecError, ValueError, RecursionError):
            self.fail("the tool wrote over its own result")
        else:
            if isinstance(verdict, Returned) and len(verdict.json) > self._limit_bytes:
                self._overflow()
            elif verdict:
                self.finish(verdict)

    def _return(self, result: bytes) -> None:
        # Quoting can make text six times longer.
        if len(result) > wire.MAX_FRAME_BYTES - _ENVELOPE_BYTES:
            self._overflow()
        else:
            self.finish(Returned(result))

    def _overflow(self) -> None:
        self.stop_at(f"the output limit of {self._limit_bytes} bytes")


def _parse(stdout: bytes) -> tuple[bytes, bool]:
    """A command's output as JSON, and whether it says that the effect was not applied."""
    try:
        value = json.decode(stdout)
    except (MsgspecError, ValueError, RecursionError):
        return json.encode(stdout.decode(errors="replace").removesuffix("\n")), False
    return stdout.strip(), isinstance(value, dict) and "not_applied" in value
