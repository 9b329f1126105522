"""How the care of the log is going, in files for `hkos status` and `hkos doctor`."""

import logging
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from hkos.home import Home

RESTORED = "restored"
"""A file in the state folder, from a restore until an operator reconciles."""
SWAPPING = "swapping"
"""A file in the state folder, while a restore exchanges its parts."""

AFTER_RESTORE = "the log came from a backup, so every effect is held for approval"
RECONCILE = "find out what ran after the backup, then run hkos audit reconcile"

CUT_OFF = "a restore into the state folder was cut off; run hkos audit restore again"

REPORTED = 3
"""The status of a round that failed, and has said why."""
ROUND_BYTES = 4 << 20
"""How far the log grows between two rounds of the steward's."""


class Witness(Struct, frozen=True):
    name: str
    length: int = 0
    """Of the last checkpoint that it took."""
    trouble: str = ""


class Upkeep(Struct, frozen=True):
    witnesses: list[Witness]
    trouble: str
    """Why the steward's last round failed."""


def read(home: Home) -> Upkeep:
    witnesses, trouble = list[Witness](), ""
    with suppress(OSError, DecodeError):
        witnesses = json.decode((home.run / "witnesses.json").read_bytes(), type=list[Witness])
    with suppress(OSError, DecodeError):
        trouble = json.decode((home.run / "steward.json").read_bytes(), type=str)
    return Upkeep(witnesses, trouble)


def report_witnesses(home: Home, witnesses: list[Witness]) -> None:
    _publish(home.run / "witnesses.json", witnesses)


def report_round(home: Home, trouble: str) -> None:
    _publish(home.run / "steward.json", trouble)


def forget(home: Home) -> None:
    for name in ("witnesses.json", "steward.json"):
        (home.run / name).unlink(missing_ok=True)


def _publish(path: Path, news: object) -> None:
    try:
        (draft := path.with_suffix(".new")).write_bytes(json.encode(news))
        draft.replace(path)
    except OSError as error:
        logging.warning("hkos status will be out of date: %s", error)
