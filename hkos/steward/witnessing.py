"""Hands each new checkpoint to the witnesses: `python -m hkos.steward.witnessing HOME FOLDER`.

Each has a thread, so one that hangs delays no other. One that is behind is sent the newest alone,
which vouches for all before it. Standard input carries the `[audit]` table, and is then a lifeline.
"""

import fcntl
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from msgspec import json, msgpack

from hkos import wire
from hkos.home import Home
from hkos.supervisor import upkeep, witnesses
from hkos_policies.schema import Audit
from hkos_tcb import disk
from hkos_tcb.chain import Checkpoint, Corrupt

LOOK_S = 0.2
MAX_BACKOFF_S = 10
FAREWELL_S = 20
"""The longest that a shutdown waits. The supervisor waits a little longer."""


class Courier(ABC):
    def __init__(self, name: str, timeout_s: float) -> None:
        self.name, self.timeout_s = name, timeout_s
        self.wanted: Checkpoint | None = None
        self.sent: Checkpoint | None = None
        self._trouble, self._began, self._due = "", 0.0, threading.Event()

    @abstractmethod
    def deliver(self, point: Checkpoint) -> None: ...

    def offer(self, point: Checkpoint) -> None:
        self.wanted = point
        self._due.set()

    def report(self) -> upkeep.Witness:
        hangs = self._began and time.monotonic() - self._began > self.timeout_s
        trouble = f"no answer in {self.timeout_s:g} s" if hangs else self._trouble
        return upkeep.Witness(self.name, self.sent.length if self.sent else 0, trouble)

    def run(self) -> None:
        backoff_s = None
        while True:
            self._due.wait(backoff_s)
            self._due.clear()
            if not (point := self.wanted) or point == self.sent:
                continue
            self._began = time.monotonic()
            try:
                self.deliver(point)
                self.sent, self._trouble, backoff_s = point, "", None
            except (OSError, ValueError, Corrupt) as error:
                self._trouble, backoff_s = str(error), min(MAX_BACKOFF_S, 2 * (backoff_s or 0.5))
            self._began = 0


class Folder(Courier):
    def __init__(self, folder: Path, timeout_s: float, home: Home) -> None:
        super().__init__(str(folder), timeout_s)
        self._folder, self._home, self._keys = folder, home, b""

    def deliver(self, point: Checkpoint) -> None:
        # It may have been away at the start. What it holds is evidence, and is never written over.
        if (held := witnesses.read(self._folder)) and held != self.sent:
            witnesses.check(self._home, held)
        if held and held.length >= point.length:
            return
        keys = (self._home.witness / witnesses.KEYS).read_bytes()
        if keys != self._keys or not held:
            disk.replace(self._folder / witnesses.KEYS, keys)
            self._keys = keys
        (history := self._folder / witnesses.HISTORY).mkdir(exist_ok=True)
        with (history / time.strftime("%Y-%m-%d.jsonl", time.gmtime())).open("a+b") as day:
            torn = day.tell() and os.pread(day.fileno(), 1, day.tell() - 1) != b"\n"
            day.write(b"\n" * torn + _line(point))
            day.flush()
            os.fsync(day.fileno())
        disk.sync(history)
        disk.replace(self._folder / witnesses.NEWEST, _line(point))


class Command(Courier):
    def __init__(self, number: int, words: list[str], timeout_s: float, cwd: str) -> None:
        super().__init__(f"command {number} ({words[0]})", timeout_s)  # The rest may be secret.
        self._words, self._cwd = words, cwd
        self._process: subprocess.Popen[bytes] | None = None

    def deliver(self, point: Checkpoint) -> None:
        # A file, since a pipe would stay open in whatever the command leaves running.
        with tempfile.TemporaryFile() as complaints:
            self._process = process = subprocess.Popen(
                self._words,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=complaints,
                cwd=self._cwd,
                start_new_session=True,
            )
            try:
                process.communicate(_line(point), self.timeout_s)
            except subprocess.TimeoutExpired:
                self.kill()
                process.wait()
                raise TimeoutError(f"no answer in {self.timeout_s:g} s") from None
            if process.returncode:
                complaints.seek(max(0, complaints.seek(0, os.SEEK_END) - 200))
                said = complaints.read(200).decode(errors="replace").strip().splitlines()[-1:]
                raise OSError(": ".join([f"it ended with status {process.returncode}", *said]))

    def kill(self) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


class Post:
    def __init__(self, home: Home, couriers: list[Courier]) -> None:
        self._home, self._couriers = home, couriers
        self._text = b""
        self._reports = [courier.report() for courier in couriers]
        upkeep.report_witnesses(home, self._reports)
        for courier in couriers:
            threading.Thread(target=courier.run, daemon=True).start()

    def look(self) -> None:
        with suppress(OSError, ValueError):  # The core will not start on such a file.
            if (text := (self._home.witness / witnesses.NEWEST).read_bytes()) != self._text:
                self._text, point = text, json.decode(text, type=Checkpoint)
                for courier in self._couriers:
                    courier.offer(point)
        if (reports := [courier.report() for courier in self._couriers]) != self._reports:
            for was, now in zip(self._reports, reports, strict=True):
                if now.trouble and not was.trouble:
                    logging.warning("%s fails: %r", now.name, now.trouble)
            upkeep.report_witnesses(self._home, reports)
            self._reports = reports

    def finish(self) -> None:
        """Deliver the last checkpoint. A witness that is failing already gets a second at most."""
        began, log = time.monotonic(), os.open(self._home.audit, os.O_RDONLY)
        while _is_locked(log) and time.monotonic() - began < FAREWELL_S:
            time.sleep(0.02)  # The supervisor was killed, and the core has yet to sign off.
        self.look()
        began = time.monotonic()
        for courier in self._couriers:
            while courier.sent != courier.wanted:
                patience_s = 1 if courier.report().trouble else FAREWELL_S
                if time.monotonic() - began > patience_s:
                    logging.warning("%s did not get the last checkpoint", courier.name)
                    break
                time.sleep(0.01)
        self.look()


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def _line(point: Checkpoint) -> bytes:
    return json.encode(point) + b"\n"


def main(home: Home, cwd: str) -> None:
    message = wire.receive(sys.stdin.buffer)
    audit = msgpack.decode(message, type=Audit)
    timeout_s = audit.witness_timeout_s
    folders = [Folder(Path(folder), timeout_s, home) for folder in audit.witness_folders]
    commands = [Command(*each, timeout_s, cwd) for each in enumerate(audit.witness_commands, 1)]
    post = Post(home, [*folders, *commands])
    post.look()
    while not select.select([sys.stdin], [], [], LOOK_S)[0]:
        post.look()
    post.finish()
    for command in commands:
        command.kill()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s witnesses: %(message)s")
    os.umask(0o022)  # A checkpoint is no secret. Its folder says who may read it.
    main(Home(Path(sys.argv[1])), sys.argv[2])
    os._exit(0)
