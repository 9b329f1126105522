"""The log as it lies in the state folder, with its witness."""

from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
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
        self.signing_key = home.keys / "signing.key"
        self.home, self.chain = home, Chain()

    def signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.signing_key.read_bytes())

    def checkpoint(self) -> Checkpoint:
        try:
            point = json.decode(self.witness.read_bytes(), type=Checkpoint)
            return check_signature(self.public_key.read_text().split(), point)
        except (OSError, ValueError) as error:
            raise Corrupt(f"the witness or its public key cannot be read: {error}") from None

    def segments(self) -> Segments:
        return Segments(self.home.audit, ".log")

    def records(self) -> Iterator[Record]:
        """Every record after `chain`, which moves with them. Each is checked on the way."""
        # The checkpoint first: a live log only grows past it.
        point, lines = self.checkpoint(), self.segments().lines(self.chain.offset)
        try:
            yield from map(_decode, self.chain.follow(lines, point))
        except DecodeError as error:
            raise Corrupt(f"record {self.chain.length} is of a later release: {error}") from None
