"""The keys and first checkpoint of a new log."""

import os

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import json

from hkos.home import Home
from hkos_tcb import chain, disk
from hkos_tcb.store import Store
from hkos_tcb.vault import SLOT_BYTES, Vault


def found(home: Home) -> None:
    """Does nothing where a log or its witness already is. The witness is written last."""
    store, key = Store(home), Ed25519PrivateKey.generate()
    if store.witness.exists() or store.segments().size:
        return
    Vault(home).keys.append(os.urandom(SLOT_BYTES))  # the host's slot
    disk.replace(store.signing_key, key.private_bytes_raw())
    disk.replace(home.keys / "digest.key", os.urandom(32))
    disk.replace(store.public_key, key.public_key().public_bytes_raw().hex().encode() + b"\n")
    disk.sync(home.root)
    disk.replace(store.witness, json.encode(chain.sign(key, 0, chain.GENESIS)) + b"\n")
