"""The log as it lies in the state folder, with its witness."""

from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec import DecodeError, json

from hkos.abi.records import Record
from hkos.home import Home
from hkos_tcb.chain import Chain, Checkpoint, Corrupt, check_signature
from hkos_tcb.disk import Segments

_decode = json.Decoder(Record).decode


class Store:
    def __init__(self, home: Home, witness: Path | None = None, key: Path | None = None) -> None:
        self.witness = witness or home.witness / "checkpoint.json"
        self.public_key = key or home.witness / "public.key"
        self.chain = Chain()
        self._folder = home.audit

    def checkpoint(self) -> Checkpoint:
        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.public_key.read_text()))
            return check_signature(key, json.decode(self.witness.read_bytes(), type=Checkpoint))
        except (OSError, ValueError) as error:
            raise Corrupt(f"the witness or its public key cannot be read: {error}") from None

    def segments(self) -> Segments:
        return Segments(self._folder, ".log")

    def records(self) -> Iterator[Record]:
        """Every record, checked on the way. `chain.length` is the number of the last yielded."""
        # The checkpoint first: a live log only grows past it.
        point = self.checkpoint()
        try:
            yield from map(_decode, self.chain.follow(self.segments().lines(), point))
        except DecodeError as error:
            raise Corrupt(f"record {self.chain.length} is of a later release: {error}") from None
