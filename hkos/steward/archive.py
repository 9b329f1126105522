"""The folder that retired segments go to. It is laid out as a state folder, and has no keys."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from msgspec import json

from hkos.abi.errors import Invalid, Unavailable
from hkos.home import Home
from hkos.steward import sparse
from hkos.supervisor import witnesses
from hkos_tcb import chain, disk
from hkos_tcb.store import Store

LOOK_S, FILE_S = 10, 300
"""To show that it is there, and to take one file of about 64 MB."""


def deposit(home: Home, folder: Path, files: Iterable[Path], end: chain.Chain) -> None:
    """Returns once `files`, and a checkpoint of the log up to `end`, are on the archive's disk."""
    within(LOOK_S, folder, partial(_lay_out, Home(folder)))
    for file in files:
        within(FILE_S, folder, partial(_copy, file, folder / file.relative_to(home.root)))
    within(FILE_S, folder, partial(_vouch, Store(home), Home(folder), end))


def within(timeout_s: float, folder: Path, step: Callable[[], None]) -> None:
    """Snapshots wait for the caller. A step that is left behind only ever adds to the archive."""
    try:
        witnesses.within(timeout_s, step)
    except TimeoutError:
        raise Unavailable(
            f"{folder} gave no answer in {timeout_s:g} s, so nothing is retired; check its mount"
        ) from None


def _lay_out(archive: Home) -> None:
    for each in (archive.audit, archive.payloads, archive.witness):
        each.mkdir(0o700, exist_ok=True)  # Not the folder itself: its disk may be unmounted.
    os.statvfs(archive.root)  # The above may have been answered from a cache.


def _copy(file: Path, copy: Path) -> None:
    if not copy.exists():
        sparse.write(copy, file.stat().st_size, sparse.pieces(file))
    if not _covers(copy, file):
        raise Invalid(f"{copy} is not this log's, or is damaged; name a new archive in [audit]")


def _vouch(store: Store, archive: Home, end: chain.Chain) -> None:
    # A log that came from a backup retires again what the archive has already.
    if (held := witnesses.read(archive.witness)) is None or held.length < end.length:
        point = chain.sign(store.signer(), end.length, end.head)
        disk.replace(archive.witness / witnesses.KEYS, store.public_key.read_bytes())
        disk.replace(archive.witness / witnesses.NEWEST, json.encode(point) + b"\n")
    disk.sync(archive.root)


def _covers(copy: Path, file: Path) -> bool:
    """Whether it has all that `file` has. Ours may have been thinned since it was copied."""
    with copy.open("rb", buffering=0) as other:
        for offset, ours in sparse.pieces(file):
            theirs = os.pread(other.fileno(), len(ours), offset)
            if ours != theirs and (
                file.suffix == ".log" or int.from_bytes(ours) & ~int.from_bytes(theirs)
            ):
                return False
    return copy.stat().st_size == file.stat().st_size
