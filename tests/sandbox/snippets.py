"""A tool that runs the code it is sent, so that a test can run the same code outside a sandbox."""

import ctypes
import os
from typing import Any

_MODULES = "ctypes fcntl os resource signal socket subprocess sys tempfile termios time"


def run(code: str) -> Any:
    """What `code` leaves in `result`, or else "done"; "stopped" if the system refuses it."""
    names = {name: __import__(name) for name in _MODULES.split()} | {"libc": libc}
    try:
        exec(code, names)
    except OSError:
        return "stopped"
    return names.get("result", "done")


def libc(name: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
