"""A write-through cache of the ledger. Every write passes through here, so it is never stale."""

from collections import OrderedDict

from hkos.abi.core import Value
from hkos.router import Router
from hkos_fastpath.calls import Get, Put, PutBack

CAPACITY_BYTES = 64 << 20
ENTRY_BYTES = 1024
"""Charged for each entry besides its value, so that misses and tiny values are bounded too."""


class Cache:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._values: OrderedDict[str, Value] = OrderedDict()
        self._bytes = 0
        # Only the last call begun on a key may fill it, and only if no write has ended since.
        self._filler: dict[str, object] = {}
        router.serve({Get: self.get, Put: self.put, PutBack: self.put_back}, to=["gate"])
        router.watchers.append(self._clear)

    async def get(self, call: Get) -> tuple[Value, bool]:
        key = call.load.key
        if value := self._values.get(key):
            self._values.move_to_end(key)
            return value, True
        self._filler[key] = call
        try:
            value = await self._router.call(call.load)
            return value, False
        finally:
            if self._filler.get(key) is call:
                self._replace(key, value)

    async def put(self, call: Put) -> int:
        key, value = call.write.key, None
        self._replace(key, None)
        self._filler[key] = call
        try:
            written = await self._router.call(call.write)
            value = Value(call.write.json, written.version, written.labels)
        finally:
            self._replace(key, value if self._filler.get(key) is call else None)
        return written.version

    async def put_back(self, call: PutBack) -> Value:
        # Which keys change is known only afterwards, and not at all if the call fails.
        try:
            return await self._router.call(call.rewind)
        finally:
            self._clear(call.namespace)

    def _replace(self, key: str, value: Value | None) -> None:
        self._filler.pop(key, None)
        if old := self._values.pop(key, None):
            self._bytes -= _size(old)
        if value:
            self._values[key] = value
            self._bytes += _size(value)
        while self._bytes > CAPACITY_BYTES:
            self._bytes -= _size(self._values.popitem(last=False)[1])

    def _clear(self, prefix: str = "") -> None:
        for key in [key for key in (*self._values, *self._filler) if key.startswith(prefix)]:
            self._replace(key, None)


def _size(value: Value) -> int:
    return ENTRY_BYTES + len(value.json or b"")
