"""Standard input as a lifeline: nothing is written to it, and its end is the process's."""

import fcntl
import os
import select
import signal


def hold() -> None:
    """Have Linux send SIGTERM when it closes. A thread could not act while a load holds the GIL."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        raise SystemExit
