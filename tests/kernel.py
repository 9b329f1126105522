"""A real kernel in a scratch folder, driven as an operator would drive it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

MODES = ["hybrid", "macro", "micro"]


def need(present, reason):
    """Skip for a user who lacks something. CI has everything, so there it is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def eventually(check, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


class Kernel:
    wrap = staticmethod(list)
    """Turns each command into the one that is run."""

    def __init__(self, folder: Path, config: str, mode="hybrid", env=None):
        self.folder, self.home, self.mode = folder, folder / "home", mode
        self.env = os.environ | {"HKOS_HOME": str(self.home)} | (env or {})
        self.configure(config)

    def configure(self, config):
        if "[kernel]" not in config:
            config += "\n[kernel]\n"
        text = config.replace("[kernel]", '[kernel]\nlisten = "127.0.0.1:0"')
        (self.folder / "hkos.toml").write_text(text)

    def run(self, *arguments):
        command = self.wrap([sys.executable, "-m", "hkos", *map(str, arguments)])
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )

    def cli(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json"))

    def up(self):
        self.cli("up", "--detach", "--mode", self.mode)
        return self

    def down(self):
        self.cli("down")

    def key(self, agent):
        return self.cli("key", "create", agent).strip()

    def records(self, kind=None):
        self.cli("audit", "checkpoint")
        records = self.json("audit", "log", "--payloads")
        return [record for record in records if kind in (None, record["event"]["type"])]

    def budget(self, level, unit="risk"):
        return next(b for b in self.json("budget") if (b["level"], b["unit"]) == (level, unit))

    def pids(self):
        status = self.json("status")
        return {p["name"]: p["pid"] for p in status["processes"] + status["helpers"]}

    def kill(self, name):
        """kill -9 one process, and wait until its successor serves."""
        pid = self.pids()[name]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: self.pids().get(name, pid) != pid and self.json("status")["serving"])

    def crash(self):
        """kill -9 every process at once, as a power cut would."""
        supervisor = psutil.Process(self.json("status")["pid"])
        processes = [supervisor, *supervisor.children()]
        for process in processes:
            process.suspend()  # or one might see another die, and stop cleanly
        for process in processes:
            process.kill()
        eventually(lambda: not any(map(alive, processes)))

    def __enter__(self):
        return self.up()

    def __exit__(self, *_):
        self.down()
        log = self.home / "kernel.log"
        assert "Traceback" not in log.read_text(), log.read_text()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
