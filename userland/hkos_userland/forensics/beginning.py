"""Where a log begins. Once its head is retired, that is at a snapshot."""

from contextlib import suppress
from pathlib import Path

from msgspec import json

from hkos.home import Home
from hkos_tcb.chain import Chain, Corrupt
from hkos_tcb.disk import Segments

_POSITION_BYTES = 256


def beginning(home: Home, log: Segments) -> tuple[Chain, Path | None]:
    """The position before the first record, on the word of the snapshot that comes with it."""
    if not log.starts or log.starts[0] == 0:
        return Chain(), None
    for path in sorted(home.snapshots.glob("*.snapshot")):
        with suppress(OSError, ValueError):
            if (at := position(path)).offset >= log.starts[0]:
                return at, path
    raise Corrupt(f"all before {log.path(log.starts[0]).name} is missing, and is in no snapshot")


def position(snapshot: Path) -> Chain:
    """It leads the state, which may be large and is left unread."""
    with snapshot.open("rb") as file:
        file.readline()
        text = file.read(_POSITION_BYTES).removeprefix(b'{"chain":')
    return json.decode(text[: text.index(b"}") + 1], type=Chain)
