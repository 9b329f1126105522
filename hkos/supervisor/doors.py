"""The folder that clients come to, private or shared, and the sockets in it.

The supervisor holds the listeners, so clients that connect during a restart wait instead of
failing.
"""

import fcntl
import os
import shlex
import shutil
import socket
import stat
import struct
from pathlib import Path

from hkos import lobby
from hkos.abi.errors import Unavailable
from hkos.address import address
from hkos.home import Home
from hkos_policies.loader import listen_address
from hkos_policies.schema import Config

BACKLOG = 4096

_WRITE_LOCK = struct.pack("hhqqi0q", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def make(home: Home, *, shared: bool) -> None:
    """The caller holds the state folder's locks, so whatever is here was left by a crash."""
    remove(home)
    if shared:
        home.doors.symlink_to(_lobby(home))
    else:
        home.doors.mkdir()
    # A new file, locked before others can open it: no lock of theirs can stand in its way. The
    # lock goes with the descriptor, which stays open, and so it passes through `--detach`'s fork.
    sign = os.open(home.doors / lobby.SIGN, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    os.write(sign, bytes(home.root))
    fcntl.fcntl(sign, fcntl.F_OFD_SETLK, _WRITE_LOCK)
    os.fchmod(sign, 0o644)


def remove(home: Home) -> None:
    if home.doors.is_symlink():
        home.doors.unlink()
        # Not where the link led: in a copy of a state folder, that is another kernel's lobby.
        _clear(lobby_of(home))
    shutil.rmtree(home.doors, ignore_errors=True)


def lobby_of(home: Home) -> Path:
    return lobby.base() / lobby.name(home.root)


def obstacle(folder: Path) -> tuple[str, str] | None:
    """Why this user's kernel cannot have this lobby, and the fix."""
    above = list(filter(os.path.lexists, (folder, *folder.parents)))
    if place := lobby.exposure(folder, os.getuid()):
        fix = {
            folder: f"run `sudo rm -r {shlex.quote(str(folder))}`",
            folder.parent: f"run `sudo install -d -m 755 -o root {shlex.quote(str(place))}`",
        }.get(place, "set HKOS_RUN_DIR to another place")
        return f"another user could change {place}", fix
    if closed := [p for p in above if p != folder and not p.stat().st_mode & stat.S_IXOTH]:
        return f"other users cannot enter {closed[-1]}", "open it, or set HKOS_RUN_DIR"
    if not os.access(above[0], os.W_OK):
        return f"{folder} cannot be made or written", (
            f"run `sudo install -d -m 755 -o {os.getuid()} {shlex.quote(str(folder))}` after each"
            " boot, or use the unit from `hkos host systemd`, whose RuntimeDirectory does that"
        )
    return None


def listen(path: Path, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, kind)
    with address(path) as name:
        listener.bind(name)
    path.chmod(0o666)  # Its folder says who can reach it.
    listener.listen(BACKLOG)
    return listener


def http(config: Config) -> socket.socket:
    host, port = listen_address(config.kernel)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        advice = "change listen under [kernel]"
        raise Unavailable(
            f"cannot listen on {config.kernel.listen}: {error.strerror}; {advice}"
        ) from None


def _clear(folder: Path) -> None:
    if not obstacle(folder):
        shutil.rmtree(folder, ignore_errors=True)  # One that root made for us stays, empty.


def _lobby(home: Home) -> Path:
    if not (trouble := obstacle(folder := lobby_of(home))):
        _clear(folder)
        for each in reversed((folder, *folder.parents)):
            if each == folder or not each.exists():
                each.mkdir(exist_ok=True)
                each.chmod(0o755)
        trouble = obstacle(folder)  # Under /tmp, someone may have been quicker.
    if trouble:
        raise Unavailable("the configuration names other users, but {}; {}".format(*trouble))
    return folder
