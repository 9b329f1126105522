"""A kernel that lives for one `with` block, for the demo and the benchmarks."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hkos import python
from hkos.abi.errors import Unavailable
from hkos.home import Home
from hkos.supervisor import status


@contextmanager
def kernel(folder: Path, *options: str) -> Iterator[Home]:
    """Runs `folder`/hkos.toml with its state in `folder`/state, and points the SDK at it."""
    home = Home(folder.resolve() / "state")
    pointers = {"HKOS_HOME": str(home.root), "HKOS_SOCKET": str(home.gate_socket)}
    command = python.module("hkos", "up", *options)
    with (
        _in_environment(pointers),
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as supervisor,
    ):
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


@contextmanager
def _in_environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
