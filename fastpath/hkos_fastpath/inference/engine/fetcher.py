"""Fetches a model in another process, whose threads and sockets the worker does not inherit."""

import os
import subprocess
import sys
from pathlib import Path

from hkos import python
from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine import lifeline, models


def fetch_apart(model: str) -> Path:
    if not models.is_cached(model):
        run_apart(__name__, model)
    return models.location(model)


def run_apart(module: str, model: str) -> str:
    """What it printed. If it fails, that is the cause."""
    command = python.module(module, model)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        # Not `communicate`, which would close the child's lifeline.
        assert child.stdout
        said = child.stdout.read().strip()
        if status := child.wait():
            cause = said.decode(errors="replace")
            raise Unavailable(cause or f'fetching model "{model}" crashed with status {status}')
    return os.fsdecode(said)


if __name__ == "__main__":
    lifeline.hold()
    try:
        models.fetch(sys.argv[1])
    except Unavailable as error:
        print(error)
        sys.exit(1)
