"""The audit service: the only writer of durable state.

A record takes its place in the chain at once, and reaches the disk with whatever else has gathered
by then, so concurrent calls share their syncs. Keys go first, then payloads, then the log, so no
record on disk names something that is not. An erased key is wiped last, so none goes unrecorded.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import json
from msgspec.structs import replace

from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.errors import Invalid, Unavailable
from hkos.abi.policy import Policy
from hkos.home import Home
from hkos_tcb import chain, disk
from hkos_tcb.invariant import Halt
from hkos_tcb.store import Store
from hkos_tcb.vault import SLOT_BYTES, Erased, Vault

LINGER_S = 0.005
"""How long a record that nobody waits for may stay in memory."""
SIGN_EVERY_S = 1.0
FEW = 128
KERNEL_EVENTS = set(get_args(ev.KernelEvent))


class Audit:
    def __init__(self, home: Home, store: Store, *, may_block: bool = False) -> None:
        """`store` has been read to its end. It `may_block` where no hot call is served."""
        self._may_block, self._key = may_block, store.signer()
        self._store, self._chain, self._log = store, store.chain, store.segments()
        self._log.trim(store.chain.torn_bytes)
        self._vault = Vault(home)
        self._vault.keys.trim(0)
        self._lines: list[bytes] = []
        self._chores: list[Callable[[], None]] = []
        """To be done once the lines that ordered them are on disk."""
        self._waiting: list[asyncio.Future[None]] = []
        self._durable = self._chain.length, self._chain.head
        self._loop = asyncio.get_running_loop()
        self._due, self._unsigned, self._signing = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._disk, self._placed = ThreadPoolExecutor(2), self._loop.create_future()
        self._placed.set_result(None)
        self._work = [asyncio.create_task(work()) for work in (self._commit, self._keep_signing)]

    def append(self, call: core.Append) -> Awaitable[None]:
        if type((record := call.record).event) in KERNEL_EVENTS:
            record = replace(record, event=self._heed(record.event))
        self._place(record)
        return self._flushed() if call.durable else self._placed

    def destroy(self, slots: list[int]) -> None:
        for offset in self._vault.destroy(slots):
            self._chores.append(partial(self._vault.keys.wipe, offset, SLOT_BYTES))

    async def notes(self, call: core.Notes) -> None:
        for note in call.notes:
            slot = self._vault.slot_for(note.record.task) if note.slot is None else note.slot
            if not (isinstance(note.record.event, ev.HotEvent) and 0 <= slot < self._vault.slots):
                raise Invalid("the fast path may record hot calls only, under a key that exists")
            self._place(replace(note.record, sealed=self._vault.seal(slot, note.payloads)))
        await self._flushed()

    async def seal(self, call: core.Seal) -> tuple[int, ev.Sealed]:
        slot = self._vault.slot_for(call.task) if call.slot is None else call.slot
        return slot, self._vault.seal(slot, call.payloads)

    async def unseal(self, call: core.Unseal) -> bytes:
        try:
            return self._vault.unseal(call.reference)
        except Erased:
            raise Invalid("the call is done, but an operator has erased what it gave") from None
        except chain.Corrupt as error:
            raise Unavailable(f"{error}; see hkos audit verify --payloads") from None

    async def sign(self, _: core.Sign | None = None) -> None:
        await self._flushed()
        async with self._signing:
            text = json.encode(chain.sign(self._key, *self._durable)) + b"\n"
            await self._on_disk(disk.replace, self._store.witness, text)

    async def rotate(self, call: core.Rotate) -> str:
        """The new key is published before it signs, so a crash at any step leaves a sound log."""
        async with self._signing:
            key, listed = Ed25519PrivateKey.generate(), self._store.public_key
            public = key.public_key().public_bytes_raw()
            event = ev.Rotated(public.hex(), chain.sign(self._key, 0, public, "key").signature)
            await self.append(core.Append(ev.Record(time.time_ns(), event, uid=call.uid), True))
            await self._on_disk(disk.replace, listed, f"{listed.read_text()}{event.key}\n".encode())
            await self._on_disk(disk.replace, self._store.signing_key, key.private_bytes_raw())
            self._key = key
        await self.sign()
        return event.key

    def _heed(self, event: ev.AnyEvent) -> ev.AnyEvent:
        """Do what a record orders of the storage itself. Returns what is to be logged."""
        match event:
            case ev.Booted(policy=policy) | ev.Reloaded(policy=policy):
                return replace(event, policy=_discreet(policy))
            case ev.Erased(slots=slots):
                self.destroy(slots)
            case ev.Retired():
                self._vault.forget_payloads()
                # Only whole files are retired, and a quiet kernel would never fill one.
                self._chores += [partial(s.append, b"") for s in (self._log, self._vault.payloads)]
        return event

    def _place(self, record: ev.Record) -> None:
        if not self._lines:
            self._loop.call_later(LINGER_S, self._due.set)
        self._lines.append(self._chain.extend(json.encode(record)))

    def _flushed(self) -> asyncio.Future[None]:
        if not self._waiting:
            self._due.set()
        self._waiting.append(waiter := self._loop.create_future())
        return waiter

    async def _commit(self) -> None:
        while await self._due.wait():
            self._due.clear()
            lines, waiting, self._lines, self._waiting = self._lines, self._waiting, [], []
            if lines:
                reached = self._chain.length, self._chain.head
                parts = [*self._vault.take(), (self._log, b"".join(lines))]
                chores, self._chores = self._chores, []
                # Handing a few records to a thread and back takes longer than their sync.
                await self._on_disk(_write, parts, here=self._may_block and len(lines) <= FEW)
                for chore in chores:
                    await self._on_disk(chore)
                self._durable = reached
                self._unsigned.set()
            for waiter in waiting:
                if not waiter.done():
                    waiter.set_result(None)

    async def _keep_signing(self) -> None:
        while await self._unsigned.wait():
            self._unsigned.clear()
            await self.sign()
            await asyncio.sleep(SIGN_EVERY_S)

    async def _on_disk(self, write: Callable[..., None], *args: object, here: bool = False) -> None:
        try:
            if here:
                return write(*args)
            return await self._loop.run_in_executor(self._disk, write, *args)
        except OSError as error:
            # Memory is now ahead of the log, and a failed sync cannot be trusted a second time.
            raise Halt(f"the audit log cannot be written: {error}") from None


def _discreet(policy: Policy) -> Policy:
    """Without what may hold a secret, since no export can leave out a part of a record."""
    agents = dict(policy.agents)
    for name, rule in agents.items():
        kept = {k: v for k, v in rule.confinement.items() if k not in ("env", "tool_code")}
        agents[name] = replace(rule, confinement=kept)
    return replace(policy, agents=agents)


def _write(parts: list[tuple[disk.Segments, bytes]]) -> None:
    for stream, data in parts:
        if data:
            stream.append(data)
