"""Running one program confined."""

import subprocess
from collections.abc import Sequence

from hkos_sandbox import _launch
from hkos_sandbox._plan import Plan, Refused
from hkos_sandbox.profile import Profile

__all__ = ["Refused", "launch"]


def launch(
    argv: Sequence[str],
    profile: Profile,
    *,
    pass_fds: Sequence[int] = (),
    stdin: _launch.Stream = None,
    stdout: _launch.Stream = None,
    stderr: _launch.Stream = None,
    unconfined: bool = False,
) -> subprocess.Popen[bytes]:
    """Start `argv` in the best tier that the host has, with no network, or raise `Refused`.

    The process returned stands for the program: it passes signals in and the exit code out.
    Killing it, or the caller's death, ends all that the program started. `unconfined` lets the
    program run on a host with no sandbox, and weakens none that exists.
    """
    plan = Plan(tuple(argv), profile, tuple(pass_fds), unconfined)
    keeper, channel = _launch.begin(plan, stdin, stdout, stderr)
    try:
        _launch.confirm(_launch.read_all(channel))
    except Refused:
        keeper.communicate()
        raise
    return keeper
