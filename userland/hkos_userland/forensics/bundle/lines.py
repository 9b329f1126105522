"""What a bundle is made of: JSON Lines, with the log's own lines among them.

The chain shows that a record is the log's. It cannot show that none was swapped for its digest
after the export, so the last line signs all the others.
"""

from msgspec import Struct

from hkos.abi.records import Rotated
from hkos_tcb.chain import Chain, Checkpoint
from hkos_tcb.snapshots import Snapshot
from hkos_userland.forensics.source import Missing

FORMAT = 1
MAGIC = b'{"type":"Bundle",'
RECORD = b'{"seq":'
DIGEST_BYTES = 32

MAX_FILE_BYTES = 4 << 30
MAX_HELD_BYTES = 512 << 20
"""Of all lines but the digests, since a reader keeps these in memory."""
MAX_LINE_BYTES = 128 << 20
MAX_KEYS = 10_000


class Line(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Header(Line, frozen=True, tag="Bundle"):
    format: int
    made_ns: int
    subjects: list[str]
    """What the exporter named."""
    tasks: list[str]
    """Those whose records are all here."""
    public_keys: list[str]
    rotations: list[Rotated]
    start: Chain
    """The position in the log that the lines go on from."""
    checkpoint: Checkpoint
    inherited: Snapshot | None = None
    """What the incident needs of records that were retired."""


class Omitted(Line, frozen=True):
    digests: bytes
    """The SHA-256 of each record in a run that is left out."""


class Key(Line, frozen=True):
    slot: int
    material: bytes


class Sealed(Line, frozen=True):
    reference: str
    box: bytes


class Copy(Line, frozen=True):
    """A payload in the clear, since its key would open more than the incident."""

    reference: str
    plain: bytes


class Lost(Line, frozen=True):
    reference: str
    marker: Missing


class Signature(Line, frozen=True):
    seal: Checkpoint
    """Its `head` is the SHA-256 of all the lines before."""


AnyLine = Header | Omitted | Key | Sealed | Copy | Lost | Signature


def record_in(line: bytes) -> bytes:
    """The bytes that the chain covers, of a line of the log."""
    return line[line.find(b'"record":') + 9 : -2]
