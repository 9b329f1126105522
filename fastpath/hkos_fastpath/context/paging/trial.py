"""Tries to load the operator's own eviction policies, before a kernel is given them.

Each is tried in a process that is confined as the fast path is. So one that imports what the kernel
cannot see is refused here too, and one that hangs or crashes takes nothing with it.
"""

import os
import subprocess
import sys

from msgspec import msgpack

from hkos import python
from hkos_policies.problems import ConfigError, at
from hkos_policies.schema import Config, Plugin

PATIENCE_S = 10
LOADED = b"loaded"


def check_policies(config: Config) -> None:
    named = {a.eviction: n for n, a in config.agents.items() if isinstance(a.eviction, Plugin)}
    for plugin, agent in named.items():
        with at(f"[agents.{agent}]: eviction: the policy does not load"):
            if (verdict := _tried(plugin)) != LOADED:
                raise ConfigError(verdict.decode() or f"{plugin.path} ended its process")


def _tried(plugin: Plugin) -> bytes:
    command = python.module(__name__)
    try:
        sent = msgpack.encode(plugin)
        return subprocess.run(command, input=sent, capture_output=True, timeout=PATIENCE_S).stdout
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{plugin.path} was still running after {PATIENCE_S} s") from None


def _try() -> None:
    from hkos_fastpath.context.paging.tuning import PluginError, load
    from hkos_sandbox import selfconfine

    plugin, verdict = msgpack.decode(sys.stdin.buffer.read(), type=Plugin), os.dup(1)
    os.dup2(2, 1)  # What it prints is no verdict.
    selfconfine.restrict_files(read=[], write=[], hide=[])
    selfconfine.restrict_calls(network=False)
    try:
        load(plugin)
        os.write(verdict, LOADED)
    except PluginError as error:
        os.write(verdict, str(error).encode(errors="backslashreplace"))
    os._exit(0)  # A thread that it started would be waited for.


if __name__ == "__main__":
    _try()
