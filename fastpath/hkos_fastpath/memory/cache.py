"""A write-through cache of the ledger. Every write passes through here, so it is never stale."""

import time
from collections import OrderedDict
from collections.abc import Callable

from msgspec.structs import replace

from hkos.abi.core import Value
from hkos.abi.errors import Conflict, Denied
from hkos.abi.policy import covers
from hkos.router import Router
from hkos_fastpath.calls import Forget, Get, Put, PutBack, Walk

CAPACITY_BYTES = 64 << 20
ENTRY_BYTES = 1024
"""Charged for each entry besides its value, so that misses and tiny values are bounded too."""

Watcher = Callable[[str, Value | None], None]
"""Hears of each write, not always in order of version. With None, the key, or the keys that it
covers if it ends in `*`, may have changed in any way."""


class Cache:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._values: OrderedDict[str, Value] = OrderedDict()
        self._bytes = 0
        # Only the last call begun on a key may fill it, and only if no write has ended since.
        self._filler: dict[str, object] = {}
        self.watchers: list[Watcher] = []
        router.serve({Get: self.get, Put: self.put, PutBack: self.put_back}, to=["gate"])
        router.serve({Walk: self.walk, Forget: self.forget}, to=["gate"])
        router.watchers.append(lambda: self._doubt("*"))

    async def get(self, call: Get) -> tuple[Value, bool]:
        if call.load.before is not None:
            return await self._router.call(call.load), False
        value = self._values.get(key := call.load.key)
        if value and not (value.expires_ns and value.expires_ns <= time.time_ns()):
            self._values.move_to_end(key)
            return value, True
        self._filler[key], value = call, None
        try:
            value = await self._router.call(call.load)
            return value, False
        finally:
            if self._filler.get(key) is call:
                self._replace(key, value)

    async def put(self, call: Put) -> Value:
        write, value, refused = call.write, None, False
        self._replace(write.key, None)
        self._filler[write.key] = call
        try:
            written = await self._router.call(write)
            value = replace(written, json=write.json, about=write.about)
        except (Conflict, Denied):
            refused = True  # After any other failure, the write may yet have been made.
            raise
        finally:
            alone = self._filler.get(write.key) is call
            self._replace(write.key, value if alone and write.json else None)
            for watch in () if refused else self.watchers:
                watch(write.key, value)
        return written

    async def walk(self, call: Walk) -> dict[str, Value]:
        return await self._router.call(call.scan)

    async def put_back(self, call: PutBack) -> Value:
        # Which keys change is known only afterwards, and not at all if the call fails.
        try:
            return await self._router.call(call.rewind)
        finally:
            self._doubt(f"{call.namespace}*")

    async def forget(self, call: Forget) -> None:
        for key in call.keys:
            self._doubt(key)

    def _replace(self, key: str, value: Value | None) -> None:
        self._filler.pop(key, None)
        if old := self._values.pop(key, None):
            self._bytes -= _size(old)
        if value:
            self._values[key] = value
            self._bytes += _size(value)
        while self._bytes > CAPACITY_BYTES:
            self._bytes -= _size(self._values.popitem(last=False)[1])

    def _doubt(self, pattern: str) -> None:
        known = (*self._values, *self._filler) if pattern.endswith("*") else [pattern]
        for key in [key for key in known if covers(pattern, key)]:
            self._replace(key, None)
        for watch in self.watchers:
            watch(pattern, None)


def _size(value: Value) -> int:
    return ENTRY_BYTES + len(value.json or b"") + len(value.about or b"")
