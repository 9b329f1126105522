"""A kernel that lives for one `with` block, for the demo and the benchmarks."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hkos.abi.errors import Unavailable
from hkos.home import Home
from hkos.supervisor import status


@contextmanager
def kernel(folder: Path, *options: str) -> Iterator[Home]:
    """Runs `folder`/hkos.toml with its state in `folder`/state, and points the SDK at it."""
    home = Home(folder.resolve() / "state")
    os.environ.update(HKOS_HOME=str(home.root), HKOS_SOCKET=str(home.gate_socket))
    command = [sys.executable, "-P", "-m", "hkos", "up", *options]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as supervisor:
        try:
            if not (supervisor.stdout and supervisor.stdout.readline()):
                raise Unavailable("the kernel did not start")
            yield home
        finally:
            supervisor.terminate()


def running(home: Home) -> status.Status:
    if (published := status.read(home)) is None:
        raise Unavailable("the kernel has stopped")
    return published
