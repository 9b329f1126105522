"""Puts a backup in a state folder. What was there is set aside, and never removed."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from msgspec import json

from hkos.abi import records as ev
from hkos.home import Home
from hkos.steward import aftermath, backup, erasure, orders
from hkos.steward.aftermath import Aftermath, Testimony
from hkos.supervisor import status, upkeep, witnesses
from hkos_tcb import disk
from hkos_tcb.chain import Corrupt, check_signature, sign
from hkos_tcb.snapshots import Snapshot
from hkos_tcb.store import Store
from hkos_userland.forensics.verification import verify


@dataclass(frozen=True)
class Restoration:
    home: Home
    unpacked: Home
    manifest: backup.Manifest
    state: Snapshot
    since: Aftermath
    damage: str
    """The first payload that does not open, if one does not."""
    occupied: bool
    ahead: list[Testimony]
    """Witnesses that will begin a new history."""
    untouched: list[Testimony]
    """Those that it does not satisfy either, but cannot reach or has no business changing."""

    @property
    def lacks(self) -> int:
        """The records that are known to have followed the backup."""
        seen = max([self.since.known, *(each.length for each in self.ahead + self.untouched)])
        return max(0, seen - self.state.chain.length)

    def carry_out(self) -> Path | None:
        """Returns where the earlier state went. Until it does return, no kernel will start."""
        orders.inscribe(self.unpacked, self._records())
        disk.replace(self.unpacked.witness / witnesses.LIST, json.encode([]))
        disk.replace(swapping := self.home.root / upkeep.SWAPPING, b"")
        aside = _new_folder(self.home.root / erasure.REPLACED, "") if self.occupied else None
        for old in filter(Path.exists, _parts(self.home)):
            if aside:
                old.rename(aside / old.name)
        for part in backup.PARTS:  # Each may take the place of an empty folder.
            (self.unpacked.root / part).rename(self.home.root / part)
        for folder in (Path(each.folder) for each in self.ahead):
            earlier = _new_folder(folder, "before-restore-")
            for name in (witnesses.HISTORY, witnesses.NEWEST):
                with suppress(FileNotFoundError):
                    (folder / name).rename(earlier / name)
            shutil.copy(folder / witnesses.KEYS, earlier)
            disk.sync(folder)
        disk.replace(self.home.root / upkeep.RESTORED, b"")
        swapping.unlink()
        disk.sync(self.home.root)
        return aside

    def _records(self) -> Iterator[ev.Record]:
        yield orders.fact(ev.Recovered(self.lacks))
        # Their programs are long gone, and any of them may have been killed or narrowed since.
        for task in self.state.capabilities.tasks.values():
            if not task.ancestors:
                yield orders.ending(self.state, task.id, "restored")
        yield from (orders.fact(ev.KeyRevoked(key, [])) for key in self.since.revoked)
        if self.since.erased:
            yield orders.fact(self.since.erased)


@contextmanager
def prepared(home: Home, file: IO[bytes], configured: list[str]) -> Iterator[Restoration]:
    """Unpacks and verifies, and changes nothing else. `configured` are the folder witnesses."""
    with orders.alone(home), orders.kernel_down(home):
        unpacked = Home(home.root / erasure.UNPACKED)
        shutil.rmtree(unpacked.root, ignore_errors=True)
        try:
            yield _examine(home, unpacked, backup.unpack(file, unpacked.root), configured)
        finally:
            shutil.rmtree(unpacked.root, ignore_errors=True)


def _examine(
    home: Home, unpacked: Home, manifest: backup.Manifest, configured: list[str]
) -> Restoration:
    damage, state = _verify(unpacked), orders.present(unpacked)
    since = aftermath.of_folders(unpacked, state, [home, *erasure.replaced(home)])
    # Keys that end with a run need no revoking, since every task ends.
    runs = {key.key for key in state.capabilities.keys.values() if key.run}
    since.revoked = [key for key in since.revoked if key not in runs]
    occupied = any(any(part.glob("*")) for part in _parts(home))
    ours = {*map(Path, configured), *_listed(home)}
    heard = (aftermath.of_witness(unpacked, each) for each in sorted({*ours, *_listed(unpacked)}))
    testimony = list(filter(None, heard))
    if _runs_elsewhere(Home(Path(manifest.home))):  # A rehearsal leaves that kernel's alone.
        ours -= {*_listed(unpacked)}
    ahead = [each for each in testimony if Path(each.folder) in ours and not each.trouble]
    untouched = [each for each in testimony if each not in ahead]
    return Restoration(home, unpacked, manifest, state, since, damage, occupied, ahead, untouched)


def _verify(unpacked: Home) -> str:
    """A damaged payload is no reason to lose all the rest, so it is only reported."""
    store = Store(unpacked)
    try:
        (unpacked.keys / "digest.key").stat()
        check_signature(store.public_key.read_text().split(), sign(store.signer(), 0, b""))
    except (OSError, ValueError, Corrupt):
        raise Corrupt("it lacks the keys that its log was written with") from None
    try:
        verify(unpacked, payloads=True, any_key=True)
    except Corrupt as damage:
        verify(unpacked, any_key=True)
        return str(damage)
    return ""


def _parts(home: Home) -> list[Path]:
    return [*(home.root / part for part in backup.PARTS), home.index]


def _listed(home: Home) -> list[Path]:
    with suppress(Corrupt):
        return witnesses.folders(home)
    return []


def _runs_elsewhere(origin: Home) -> bool:
    with suppress(OSError):
        return bool(status.read(origin))
    return False


def _new_folder(parent: Path, prefix: str) -> Path:
    parent.mkdir(0o700, exist_ok=True)
    while (folder := parent / time.strftime(f"{prefix}%Y%m%dT%H%M%SZ", time.gmtime())).exists():
        time.sleep(0.1)
    folder.mkdir()
    disk.sync(parent)
    return folder
