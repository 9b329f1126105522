"""The state at one position in the log, so that a start need not read what lies before it.

A snapshot is folded from the log by the same `apply` as any recovery, in a process of its own. So
it is the same in every mode, and no call waits for it. Its file is a signed digest, then the state.
Once records are retired it is all that is left of them, so fields may be added and never renamed.
"""

import logging
from hashlib import sha256
from itertools import islice
from pathlib import Path

from msgspec import Struct, field, json

from hkos.abi.records import Record, Stopped
from hkos.home import Home
from hkos_tcb import disk
from hkos_tcb.admission import Admission
from hkos_tcb.capabilities import Capabilities
from hkos_tcb.chain import Chain, Checkpoint, Corrupt, check_signature, sign
from hkos_tcb.ledger import Ledger
from hkos_tcb.store import Store


class Snapshot(Struct):
    chain: Chain = field(default_factory=Chain)
    capabilities: Capabilities = field(default_factory=Capabilities)
    admission: Admission = field(default_factory=Admission)
    ledger: Ledger = field(default_factory=Ledger)
    unclean: bool = False

    def apply(self, record: Record) -> None:
        for machine in (self.capabilities, self.admission, self.ledger):
            machine.apply(record)
        self.unclean = not isinstance(record.event, Stopped)


def load(store: Store, at_most: int | None = None) -> Snapshot:
    """The newest sound one that the witness covers. `store` will go on from there."""
    point, found = store.checkpoint(), Snapshot()
    most = point.length if at_most is None else min(at_most, point.length)
    for path in sorted(store.home.snapshots.glob(f"{'[0-9]' * 16}.snapshot"), reverse=True):
        try:
            if int(path.stem) <= most:
                found = _read(path, store, point)
                break
        except (Corrupt, OSError, ValueError) as error:
            logging.warning("%s is passed over: %s", path, error)
    store.chain = found.chain
    return found


def take(home: Home, at_most: int | None = None) -> Path:
    """It goes no further than the witness, since only what that has seen is surely on disk."""
    state, signed = load(store := Store(home), at_most), store.checkpoint().length
    for record in islice(store.records(), min(at_most or signed, signed) - state.chain.length):
        state.apply(record)
    body, length = json.encode(state), state.chain.length
    seal = json.encode(sign(store.signer(), length, sha256(body).digest(), "snapshot"))
    disk.replace(path := home.snapshots / f"{length:016}.snapshot", seal + b"\n" + body)
    return path


def _read(path: Path, store: Store, point: Checkpoint) -> Snapshot:
    line, _, body = path.read_bytes().partition(b"\n")
    seal = json.decode(line, type=Checkpoint)
    check_signature(store.public_key.read_text().split(), seal, "snapshot")
    if (seal.length, seal.head) != (int(path.stem), sha256(body).hexdigest()):
        raise Corrupt("it is not what was signed")
    at = (state := json.decode(body, type=Snapshot)).chain
    astray = at.length == point.length and at.head.hex() != point.head
    if astray or at.offset > store.segments().size:
        raise Corrupt("it is not of this log")
    return state
