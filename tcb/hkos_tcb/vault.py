"""Sealed payloads, and the store of keys that seal them.

A reference is `slot:offset:size:digest`. The slot names 64 bytes of the key store: an AES-GCM key
and an HMAC key. The digest is keyed, so once the slot is destroyed the log says nothing about the
payload. It is also the nonce, so one payload has one sealed form and is stored once.
"""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hkos.home import Home
from hkos_tcb.chain import Corrupt
from hkos_tcb.disk import Segments

SLOT_BYTES = 64
MAX_REMEMBERED = 250_000


class Vault:
    def __init__(self, home: Home) -> None:
        self.keys, self.payloads = Segments(home.keys, ".keys"), Segments(home.payloads, ".sealed")
        self._keys = bytearray().join(self.keys.lines())
        self._end = self.payloads.size
        self._stored: dict[bytes, str] = {}
        self._new_keys: list[bytes] = []
        self._new_payloads: list[bytes] = []

    @property
    def slots(self) -> int:
        return len(self._keys) // SLOT_BYTES

    @property
    def backlog_bytes(self) -> int:
        return self._end - self.payloads.size

    def new_slot(self) -> int:
        # This also fills out a slot that a crash left half written, and so never used.
        self._new_keys.append(os.urandom(SLOT_BYTES - len(self._keys) % SLOT_BYTES))
        self._keys += self._new_keys[-1]
        return self.slots - 1

    def digest(self, slot: int, plain: bytes) -> bytes:
        return hmac.digest(self._key(slot)[32:], plain, "sha256")[:16]

    def seal(self, slot: int, plain: bytes) -> str:
        """The payload is on disk once what `take` returns has been written."""
        digest = self.digest(slot, plain)
        if digest not in self._stored:
            if len(self._stored) >= MAX_REMEMBERED:
                self._stored.clear()
            sealed = AESGCM(self._key(slot)[:32]).encrypt(digest[:12], plain, None)
            self._stored[digest] = f"{slot}:{self._end}:{len(sealed)}:{digest.hex()}"
            self._new_payloads.append(sealed)
            self._end += len(sealed)
        return self._stored[digest]

    def unseal(self, reference: str) -> bytes:
        slot, offset, size, digest = reference.split(":")
        try:
            sealed = self.payloads.read(int(offset), int(size))
            cipher = AESGCM(self._key(int(slot))[:32])
            plain = cipher.decrypt(bytes.fromhex(digest)[:12], sealed, None)
            if self.digest(int(slot), plain).hex() == digest:
                return plain
        except (InvalidTag, OSError, ValueError):
            pass
        raise Corrupt(f"payload {reference} is changed or missing")

    def take(self) -> list[tuple[Segments, bytes]]:
        """What has yet to be written, in the order that it must be."""
        keys, self._new_keys = b"".join(self._new_keys), []
        payloads, self._new_payloads = b"".join(self._new_payloads), []
        return [(self.keys, keys), (self.payloads, payloads)]

    def _key(self, slot: int) -> bytes:
        return bytes(self._keys[slot * SLOT_BYTES : (slot + 1) * SLOT_BYTES])


def slot_of(reference: str) -> int:
    return int(reference.partition(":")[0])
