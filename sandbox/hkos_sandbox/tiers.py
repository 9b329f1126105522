"""Which sandbox this host can give, found by trying."""

import sys
from subprocess import DEVNULL

from hkos_sandbox import _launch
from hkos_sandbox._plan import Plan, Probe, Tier
from hkos_sandbox.profile import Profile

__all__ = ["Probe", "Tier", "probe"]


def probe() -> Probe:
    """Launch the interpreter in a sandbox, and say how that went. Safe among threads."""
    plan = Plan((sys.executable, "-S", "-c", ""), Profile())
    keeper, channel = _launch.begin(plan, DEVNULL, DEVNULL, DEVNULL)
    reports = _launch.reports(_launch.read_all(channel))
    code = keeper.wait()
    host = next((each for each in reports if isinstance(each, Probe)), None)
    if host and (code == 0 or host.tier is Tier.NONE):
        return host
    why = next((each for each in reports if isinstance(each, str)), f"it exited with {code}")
    return Probe(
        Tier.NONE,
        host.landlock_abi if host else 0,
        host.seccomp if host else False,
        f"a trial launch failed: {why}",
        "remove that cause, and run `hkos doctor` again",
    )
