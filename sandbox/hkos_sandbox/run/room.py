"""What a run has in its sandbox that a tool has not: a workspace, a home, terminals, a name."""

import os
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hkos_sandbox import _idmap, _linux, _mounts, _seccomp, _view
from hkos_sandbox._cell import Cell
from hkos_sandbox._mounts import NO_DEV, NO_EXEC, NO_SUID, READ_ONLY
from hkos_sandbox._plan import Refused, Tier
from hkos_sandbox._view import resolve, within
from hkos_sandbox.profile import Profile
from hkos_sandbox.run.cgroup import Cgroup
from hkos_sandbox.run.job import Job
from hkos_sandbox.run.stand_ins import StandIns
from hkos_sandbox.workspace import Workspace

HOME = Path("/run/home")

_TTY, _PTS = Path("/dev/tty"), Path("/dev/pts")
_BENCH = Path("/tmp")  # any folder would do: the mounts over it are private


class Room:
    def __init__(self, job: Job) -> None:
        """The keeper makes it. Raises `Refused` if the job's paths cannot be granted."""
        self._job = job
        self.cell = Cell(profile := _profile(job), _judge(job, profile), job.host)
        mapped = [each.folder for each in job.copies if os.geteuid() == 0]
        self._owners = {folder: _idmap.owner(folder, self.cell.user) for folder in mapped}
        self.exposes_sockets = self._exposes_sockets()
        self.cgroup = Cgroup.make(profile.memory_bytes)

    def enter(self) -> dict[int, int]:
        """For init. See `Cell.enter`."""
        self.cell.view.links[Path("/dev/ptmx")] = Path("pts/ptmx")
        stand_ins = StandIns(self.cell, self._job.layers.folder if self._job.layers else None)
        return self.cell.enter(partial(self._furnish, stand_ins))

    def environment(self) -> dict[str, str]:
        cell, job = self.cell, self._job
        given = {
            "PATH": job.program.path(cell.view.read | cell.view.write),
            "LOGNAME": cell.user.pw_name,
            # Or else a mere `git status` would rewrite the index, which is a change to review.
            "GIT_OPTIONAL_LOCKS": "0",
            "PWD": str(job.cwd),
            **({"HOME": str(HOME)} if cell.full else {}),
            **job.program.env,
            **job.env,
        }
        return cell.environment(given, [] if cell.full else job.program.packages)

    def in_memory(self) -> list[Path]:
        """The folders whose files take memory."""
        return [*self.cell.scratch, HOME] if self.cell.full else []

    def private(self) -> list[Path]:
        """The folders that are the run's own, in the full tier."""
        return [*self.in_memory(), *(each.folder for each in self._job.copies)]

    def lock(self, terminal: int | None, *, unix: bool) -> None:
        """For the program. See `Cell.lock`."""
        if self.cgroup:
            self.cgroup.join()
        writable = [_TTY]
        if self.cell.full:
            writable += [_PTS, *self.private()]
        elif terminal is not None:
            writable.append(Path(os.ttyname(terminal)))
        # Netlink is how a program lists its network interfaces.
        families = [*_seccomp.INTERNET, socket.AF_NETLINK, *[socket.AF_UNIX] * unix]
        self.cell.lock(writable=writable, sockets=families)

    def clear(self) -> None:
        """Once the processes are gone. Keeper and init both call it, as either may be killed."""
        self.cell.clear()
        if self.cgroup:
            self.cgroup.remove()

    def _exposes_sockets(self) -> bool:
        """A bound folder shows the host's sockets, read-only or not. An overlay does not."""
        view = self.cell.view
        bound = view.write | (view.read - view.public - {self._job.folder})
        return self.cell.full and not all(path.is_file() for path in bound)

    def _furnish(self, stand_ins: StandIns) -> dict[Path, int]:
        trees = {layers.folder: self._overlay(layers) for layers in self._job.copies}
        trees[_TTY] = _mounts.clone(_TTY, READ_ONLY)
        user, size = self.cell.user, self.cell.profile.memory_bytes
        trees[_PTS] = _fresh("devpts", NO_EXEC, "newinstance,ptmxmode=666,mode=600")
        trees[HOME] = _fresh(
            "tmpfs", NO_DEV, f"size={size},mode=700,uid={user.pw_uid},gid={user.pw_gid}"
        )
        _mounts.mount("tmpfs", _BENCH, NO_DEV)
        for name, text in self._names():
            (file := _BENCH / name).write_text(text)
            file.chmod(0o644)
            trees[Path("/etc", name)] = _mounts.clone(file, READ_ONLY)
        trees.update(stand_ins.trees(_BENCH))
        stand_ins.tell_git(trees[HOME])
        _mounts.unmount(_BENCH)
        return trees

    def _names(self) -> Iterator[tuple[str, str]]:
        """The host's own files may lack this user, and would name its other users and machines."""
        user = self.cell.user
        yield "hosts", f"127.0.0.1 localhost {socket.gethostname()}\n::1 ip6-localhost\n"
        own = f"{user.pw_name}:x:{user.pw_uid}:{user.pw_gid}::{HOME}:/bin/sh"
        yield "passwd", f"{own}\nroot:x:0:0::/root:/bin/sh\n"

    def _overlay(self, layers: Workspace) -> int:
        folder, user = layers.folder, self.cell.user
        with _linux.opened(layers.upper) as upper, _linux.opened(layers.work) as work:
            if os.geteuid() == 0:
                os.chown(layers.upper, user.pw_uid, user.pw_gid)
                _idmap.apply(mapped := _mounts.clone(folder, READ_ONLY), self._owners[folder])
                _mounts.attach(mapped, folder)
            with _linux.opened(folder) as lower:
                # By descriptor, since a comma or a colon in a name would be taken as syntax.
                named = {"lower": lower, "upper": upper, "work": work}
                options = [f"{layer}dir=/proc/self/fd/{fd}" for layer, fd in named.items()]
                try:
                    # Without `volatile`, each run would end by flushing the whole file system.
                    return _fresh("overlay", NO_DEV, ",".join([*options, "userxattr,volatile"]))
                except OSError as error:
                    raise Refused(_no_overlay(layers, error)) from None


def _fresh(kind: str, flags: int, options: str) -> int:
    """A new file system, which is not yet attached anywhere."""
    _mounts.mount(kind, _BENCH, flags | NO_SUID, options)
    try:
        return _mounts.clone(_BENCH, flags)
    finally:
        _mounts.unmount(_BENCH)


def _no_overlay(layers: Workspace, error: OSError) -> str:
    return (
        f"cannot make {layers.folder} copy-on-write ({error.strerror}). Its changes are kept in "
        f"{layers.entry.parent}, which must be on a local file system such as ext4, XFS or btrfs, "
        "and not on NFS or a container's own layers. Nothing may be mounted in the workspace"
    )


def _profile(job: Job) -> Profile:
    rules, folder = job.confinement, job.folder
    # The program can only make a copy of what is not there to mask.
    copied = [each.folder for each in job.copies]
    hide = [path for path in job.hide if os.access(path, os.F_OK) or not within(path, copied)]
    return Profile(
        read=(*rules.read, *([str(folder)] if folder else [])),
        write=tuple(name for name in rules.write if resolve(Path(name), {}) not in copied),
        hide=tuple(map(str, hide)),
        cwd=str(job.cwd),
        user=rules.run_as,
        memory_bytes=rules.memory_bytes,
        max_processes=rules.max_processes,
    )


def _judge(job: Job, profile: Profile) -> _view.View:
    masks = job.host.tier is not Tier.NO_NAMESPACES
    view = _view.of_sandbox(profile, "", masks=masks, runtime=job.program.needs)
    for folder in (each.folder for each in job.copies):
        # What may be read in the workspace is part of it, and may be changed like the rest.
        tops = {folder, *view.write}
        inside = {path for path in view.read if within(path, tops) == folder}
        view.read -= inside - {folder}
    return view
