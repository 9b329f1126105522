"""Fetches a model in another process, whose threads and sockets the worker does not inherit."""

import subprocess
import sys
from pathlib import Path

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine import lifeline, models


def fetch_apart(model: str) -> Path:
    if not models.is_cached(model):
        command = [sys.executable, "-P", "-m", __name__, model]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            # Not `communicate`, which would close the child's lifeline.
            assert child.stdout
            cause = child.stdout.read().decode(errors="replace").strip()
            if status := child.wait():
                raise Unavailable(cause or f'fetching model "{model}" crashed with status {status}')
    return models.location(model)


if __name__ == "__main__":
    lifeline.hold()
    try:
        models.fetch(sys.argv[1])
    except Unavailable as error:
        print(error)
        sys.exit(1)
