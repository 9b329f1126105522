"""Giving up root."""

import ctypes
import os
import pwd
import struct

from hkos_sandbox import _linux
from hkos_sandbox._plan import Refused

DAC_OVERRIDE, NET_BIND_SERVICE = 1, 10

_CAPABILITY_V3 = 0x20080522
_AMBIENT_RAISE = 2
# NOROOT and NO_SETUID_FIXUP, each with its lock: capabilities no longer follow the uid.
_UID_IS_NO_PRIVILEGE = 0b1111


def account(name: str) -> pwd.struct_passwd:
    """Whom a sandbox runs as: `name` under root, and otherwise the caller."""
    uid = os.geteuid()
    try:
        return pwd.getpwuid(uid) if uid else pwd.getpwnam(name)
    except KeyError:
        if uid:
            return pwd.struct_passwd((str(uid), "x", uid, os.getegid(), "", "/", "/bin/sh"))
        raise Refused(f"there is no user {name!r}; create it, or change run_as") from None


def keep_only(*capabilities: int) -> int:
    """Drop every other capability for good. Returns the mask of those still held."""
    header = struct.pack("Ii", _CAPABILITY_V3, 0)
    held = ctypes.create_string_buffer(24)
    _linux.call("capget", header, held)
    mask: int = struct.unpack_from("II", held)[1] & sum(1 << bit for bit in capabilities)
    _linux.call("capset", header, struct.pack("6I", mask, mask, mask, 0, 0, 0))
    _linux.prctl(_linux.SET_NO_NEW_PRIVS, 1)
    return mask


def become(user: pwd.struct_passwd) -> None:
    """Run as `user`, with no way back.

    What root grants is mostly root's own, and often closed to others. So that a grant works with
    no `chown`, a root kernel's sandbox keeps the one capability that overrides file modes. Mounts
    or Landlock decide which files there are to use it on.
    """
    if os.geteuid():
        keep_only()
        return
    try:
        _linux.prctl(_linux.SET_SECUREBITS, _UID_IS_NO_PRIVILEGE)
        os.setgroups([])
        os.setresgid(user.pw_gid, user.pw_gid, user.pw_gid)
        os.setresuid(user.pw_uid, user.pw_uid, user.pw_uid)
    except OSError as error:
        raise Refused(
            f"root cannot become {user.pw_name!r} here ({error.strerror}); give it the SETUID, "
            "SETGID and SETPCAP capabilities, or run HKOS as an ordinary user"
        ) from None
    if keep_only(DAC_OVERRIDE):
        _linux.prctl(_linux.CAP_AMBIENT, _AMBIENT_RAISE, DAC_OVERRIDE)
