"""Choosing the best tier that this host allows."""

from pathlib import Path

from hkos_sandbox import _landlock, _linux, _mounts, _seccomp
from hkos_sandbox._plan import LANDLOCK_VARIABLE, TIER_VARIABLE, Probe, Tier, tier_ceiling

NAMESPACES = _linux.NEWNS | _linux.NEWNET | _linux.NEWIPC | _linux.NEWUTS | _linux.NEWCGROUP
"""Those that a sandbox has besides its user and pid namespaces."""


def examine() -> Probe:
    """This forks, so the process must have no threads."""
    abi, ceiling = _landlock.abi(), tier_ceiling()
    if not _seccomp.available():
        fix = "install libseccomp (the package libseccomp2 on Debian and Ubuntu)"
        return Probe(Tier.NONE, abi, False, "seccomp is not available", fix)
    if ceiling is not Tier.FULL:
        why, fix = f"{TIER_VARIABLE} is {ceiling}", f"unset {TIER_VARIABLE}"
    elif obstacle := _mounts.obstacle(NAMESPACES | _linux.NEWPID):
        why, fix = f"namespaces are not available ({obstacle})", _namespace_fix()
    else:
        return Probe(Tier.FULL, abi, True)
    if ceiling is Tier.NONE:
        return Probe(Tier.NONE, abi, True, why, fix)
    if abi:
        return Probe(Tier.NO_NAMESPACES, abi, True, why, fix)
    fix += f"; or use Linux 5.13 or later, with landlock in lsm= and {LANDLOCK_VARIABLE} unset"
    return Probe(Tier.NONE, abi, True, f"{why}, and Landlock is off", fix)


def _namespace_fix() -> str:
    if Path("/.dockerenv").exists() or Path("/run/.containerenv").exists():
        return (
            "run the container as an ordinary user, with --security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined"
        )
    for setting, closed, wanted in (
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),  # Ubuntu 24.04
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "15000"),
    ):
        file = Path("/proc/sys", *setting.split("."))
        if file.exists() and file.read_text().strip() == closed:
            return f"run `sudo sysctl {setting}={wanted}`"
    return "allow user namespaces, on Linux 5.12 or later"
