"""When to take a snapshot, and which old ones to keep."""

from contextlib import suppress
from pathlib import Path

from msgspec import json

from hkos.home import Home
from hkos_tcb import snapshots
from hkos_tcb.store import Store
from hkos_userland.forensics.beginning import beginning, position

REPLAY_BYTES = 12 << 20
"""About half a second of a start."""


def listed(home: Home) -> dict[int, Path]:
    """By the number of records that each stands for, oldest first."""
    return {int(p.stem): p for p in sorted(home.snapshots.glob(f"{'[0-9]' * 16}.snapshot"))}


def note(home: Home) -> Path:
    """Of a retirement that is declared, and not yet finished."""
    return home.snapshots / "retiring.json"


def is_due(home: Home) -> bool:
    """A snapshot costs its size, so the log must have grown in step: the total is then linear."""
    offset = size = 0
    for newest in list(listed(home).values())[-1:]:
        with suppress(ValueError):
            offset, size = position(newest).offset, newest.stat().st_size
    return Store(home).segments().size - offset >= max(REPLAY_BYTES, size // 2)


def take(home: Home) -> Path:
    home.snapshots.mkdir(0o700, exist_ok=True)
    taken, kept = snapshots.take(home), listed(home)
    for length in surplus([length for length in kept if length <= int(taken.stem)], _base(home)):
        kept[length].unlink()
    for draft in home.snapshots.glob("*.new"):
        draft.unlink()
    return taken


def surplus(lengths: list[int], base: int) -> list[int]:
    """Two are kept for a start, and then fewer with age, for `hkos audit state --at`.

    One goes if the gap that it leaves is no longer than the log since that gap.
    """
    gone, newer = [], lengths[-2:][:1]
    for older, length in reversed(list(zip([0, *lengths], lengths[:-2], strict=False))):
        if length > base and newer[0] - older <= lengths[-1] - newer[0]:
            gone.append(length)
        else:
            newer = [length]
    return gone


def _base(home: Home) -> int:
    """Up to this length, snapshots stand for records that are gone or going."""
    if note(home).exists():
        length: int = json.decode(note(home).read_bytes())["length"]
        return length
    return beginning(home, Store(home).segments())[0].length
