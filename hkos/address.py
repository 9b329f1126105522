"""The address of a unix socket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def address(socket: Path) -> Iterator[str]:
    """A name for `socket` that fits the 108 bytes of a unix address, however deep it lies."""
    folder = os.open(socket.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{socket.name}"
    finally:
        os.close(folder)
