"""Sealed payloads, and the store of keys that seal them.

A reference is `slot:offset:size:digest`. The slot names 64 bytes of the key store: an AES-GCM key
and an HMAC key. The digest is keyed, so once the slot is destroyed the log says nothing about the
payload. It is also the nonce, so one payload has one sealed form and is stored once. A
reference that ends in `:z` is to a payload that was deflated before all this.
"""

import os
import zlib
from collections import ChainMap
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from hkos.abi.core import HOST_SLOT, Payloads
from hkos.abi.records import Sealed
from hkos.home import Home
from hkos_tcb.chain import Corrupt
from hkos_tcb.disk import Segments

SLOT_BYTES = 64
REMEMBERED_KEYS, REMEMBERED_PAYLOADS = 10_000, 100_000
PREAMBLE_BYTES = range(2 << 10, 64 << 10)
"""Every conversation stores its tools and system prompt anew, so these are worth deflating."""


class Erased(Corrupt):
    """The payload's key was destroyed."""


class _Key:
    def __init__(self, material: bytes) -> None:
        self.cipher, self._keyed = AESGCM(material[:32]), HMAC(material[32:], SHA256())
        self.erased = material == bytes(SLOT_BYTES)

    def digest(self, plain: bytes) -> bytes:
        (running := self._keyed.copy()).update(plain)
        return running.finalize()[:16]


class Vault:
    def __init__(self, home: Home) -> None:
        self.keys, self.payloads = Segments(home.keys, ".keys"), Segments(home.payloads, ".sealed")
        self._keys_end, self._end = self.keys.size, self.payloads.size
        self._new_keys, self._new_payloads = list[bytes](), list[bytes]()
        # Each is a young and an old generation. They turn over only in `take`, so nothing is
        # forgotten before it is on disk.
        self._keys = ChainMap[int, _Key]({}, {})
        self._owners = ChainMap[str, int]({}, {})
        self._stored = ChainMap[bytes, str]({}, {})

    @property
    def slots(self) -> int:
        return self._keys_end // SLOT_BYTES

    def slot_for(self, task: str) -> int:
        """The slot that `task` was lately given, or a new one."""
        young, old = self._owners.maps
        slot = (young.get(task) or old.get(task)) if task else None
        if slot is None or self._key(slot).erased:
            # A slot that a crash left half written was never used, and is passed over.
            material = os.urandom(-self._keys_end % SLOT_BYTES + SLOT_BYTES)
            self._new_keys.append(material)
            self._keys_end += len(material)
            self._keys[slot := self.slots - 1] = _Key(material[-SLOT_BYTES:])
        young[task] = slot
        return slot

    def seal(self, slot: int, payloads: Payloads) -> Sealed:
        """They are on disk once what `take` returns has been written."""
        key, (young, old), sealed = self._key(slot), self._stored.maps, Sealed()
        if key.erased:  # An erasure is of the past. What comes after it is kept, under a new key.
            return self.seal(self.slot_for(""), payloads)
        for name, parts in payloads.items():
            references = sealed[name] = []
            for plain in parts:
                digest = key.digest(plain)
                if not (reference := young.get(digest) or old.get(digest)):
                    first = name in ("tools", "prompt") and not references
                    mark = ":z" * (first and len(plain) in PREAMBLE_BYTES)
                    kept = zlib.compress(plain, 1) if mark else plain
                    own = key.digest(kept) if mark else digest
                    self._new_payloads.append(box := key.cipher.encrypt(own[:12], kept, None))
                    reference = f"{slot}:{self._end}:{len(box)}:{own.hex()}{mark}"
                    self._end += len(box)
                young[digest] = reference
                references.append(reference)
        return sealed

    def unseal(self, reference: str) -> bytes:
        slot, offset, size, digest, *deflated = reference.split(":")
        with suppress(InvalidTag, OSError, ValueError, zlib.error):
            if (key := self._key(int(slot))).erased:
                raise Erased(f"payload {reference} was erased")
            box = self.payloads.read(int(offset), int(size))
            plain = key.cipher.decrypt(bytes.fromhex(digest)[:12], box, None)
            if key.digest(plain).hex() == digest:
                return zlib.decompressobj().decompress(plain, 64 << 10) if deflated else plain
        raise Corrupt(f"payload {reference} is changed or missing")

    def destroy(self, slots: list[int]) -> list[int]:
        """Forget these keys. Returns where they lie in the key store, to be wiped."""
        doomed = [slot for slot in slots if HOST_SLOT < slot < self.slots]
        self._keys.update(dict.fromkeys(doomed, _Key(bytes(SLOT_BYTES))))
        return [slot * SLOT_BYTES for slot in doomed]

    def forget_payloads(self) -> None:
        """So that no later record refers to one that is about to be retired."""
        self._stored.maps = [{}, {}]

    def take(self) -> list[tuple[Segments, bytes]]:
        """What has yet to be written, in the order that it must be."""
        keys, self._new_keys = b"".join(self._new_keys), []
        payloads, self._new_payloads = b"".join(self._new_payloads), []
        _turn_over(self._keys, REMEMBERED_KEYS)
        _turn_over(self._owners, REMEMBERED_KEYS)
        _turn_over(self._stored, REMEMBERED_PAYLOADS)
        return [(self.keys, keys), (self.payloads, payloads)]

    def _key(self, slot: int) -> _Key:
        young, old = self._keys.maps
        known = young.get(slot) or old.get(slot)
        key = young[slot] = known or _Key(self.keys.read(slot * SLOT_BYTES, SLOT_BYTES))
        return key


def _turn_over(memory: ChainMap[Any, Any], most: int) -> None:
    if len(memory.maps[0]) > most:
        memory.maps = [{}, memory.maps[0]]
