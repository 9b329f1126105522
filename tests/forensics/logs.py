"""Logs written record by record, with the core's own chain, vault and keys."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import json

from hkos.abi import records as ev
from hkos.home import Home
from hkos.supervisor.founding import found
from hkos_tcb import chain, snapshots
from hkos_tcb.store import Store
from hkos_tcb.vault import Vault


class Log:
    def __init__(self, root):
        self.home = home = Home(root)
        for folder in (home.audit, home.payloads, home.keys, home.witness, home.snapshots):
            folder.mkdir(parents=True, exist_ok=True)
        found(home)
        self.store, self.vault = Store(home), Vault(home)
        self.records = list(self.store.records())
        self.first_key = self.store.public_key.read_text().split()[0]

    def add(self, *records, signed=True):
        """As a segment of their own."""
        records = [r if isinstance(r, ev.Record) else ev.Record(1, r) for r in records]
        for stream, data in self.vault.take():
            stream.append(data)
            stream.close()
        at = self.store.chain
        path = self.store.segments().path(at.offset)
        path.write_bytes(b"".join(at.extend(json.encode(record)) for record in records))
        self.records += records
        if signed:
            point = chain.sign(self.store.signer(), at.length, at.head)
            self.store.witness.write_bytes(json.encode(point))
        return path

    def rotate(self, endorser=None):
        key, listed = Ed25519PrivateKey.generate(), self.store.public_key
        public = key.public_key().public_bytes_raw()
        endorsement = chain.sign(endorser or self.store.signer(), 0, public, "key").signature
        listed.write_text(f"{listed.read_text()}{public.hex()}\n")
        self.store.signing_key.write_bytes(key.private_bytes_raw())
        return self.add(ev.Rotated(public.hex(), endorsement))

    def behead(self, archive=None):
        """Moves all segments aside but a new one. Returns the snapshot that stands for them."""
        snapshot, old = snapshots.take(self.home), self.segments()
        self.add(ev.Attached())
        (away := (archive or self.home.root / "gone") / "audit").mkdir(parents=True, exist_ok=True)
        for path in old:
            path.rename(away / path.name)
        return snapshot

    def retire(self, archive=None):
        snapshot = self.behead(archive)
        self.add(ev.Retired(int(snapshot.stem)))
        return snapshot

    def segments(self):
        return sorted(self.home.audit.iterdir())
