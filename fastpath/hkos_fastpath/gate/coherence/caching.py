"""The call that fills an agent's cache."""

from msgspec import json

from hkos.abi.core import Payloads
from hkos.abi.syscalls.coherence import Leased, MemLease
from hkos_fastpath.gate.entered import Entered
from hkos_fastpath.gate.recalling import Recalling


class Caching:
    def __init__(self, recalling: Recalling) -> None:
        self._show, self._remembering = recalling.show, recalling.remembering

    async def mem_lease(self, entered: Entered, call: MemLease) -> Leased:
        key, lease_ns = entered.resource, self._remembering.leasing.grant(entered, call)
        entry = await self._remembering.read(entered, key, None, **hits(call))
        page = self._show(entered, key, entry) if entry.json else None
        return Leased(json.encode(page), lease_ns, entry.expires_ns)


def hits(call: MemLease) -> Payloads:
    """What the log keeps of the reads that never reached the gate."""
    return {} if call.hits is None else {"hits": [json.encode(call.hits)]}
