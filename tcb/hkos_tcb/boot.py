"""Starts whichever of the core's services are placed in this process."""

import fcntl
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from hkos.abi import core
from hkos.abi import records as ev
from hkos.home import Home
from hkos.placement import CORE, Boot
from hkos.router import Router
from hkos_tcb import operator, snapshots
from hkos_tcb.audit import Audit
from hkos_tcb.chain import Corrupt
from hkos_tcb.invariant import Halt
from hkos_tcb.journal import Journal
from hkos_tcb.services import admission, capabilities, ledger
from hkos_tcb.store import Store


@asynccontextmanager
async def start(boot: Boot, router: Router) -> AsyncIterator[None]:
    home, journal, here = Home(Path(boot.home)), Journal(router), router.services
    if "audit" in here:
        # A writer whose supervisor was killed may still be finishing.
        fcntl.flock(os.open(home.audit, os.O_RDONLY), fcntl.LOCK_EX)
    store, erased = Store(home), list[int]()
    try:
        state = snapshots.load(store)
        if "capabilities" in here:
            capabilities.Service(router, journal, state.capabilities)
        if "ledger" in here:
            ledger.Service(router, journal, state.ledger)
        if "admission" in here:
            digest_key = (home.keys / "digest.key").read_bytes()
            admission.Service(router, journal, state.admission, digest_key)
        rights, unclean = state.capabilities, state.unclean
        del state  # What this process does not serve would only go stale.
        for fact in store.records():
            journal.apply(fact)
            unclean = not isinstance(fact.event, ev.Stopped)
            if isinstance(fact.event, ev.Erased):  # A crash may have come before the wipe.
                erased += fact.event.slots
    except Corrupt as error:
        raise Halt(f"the audit log does not verify: {error}; restore it from a backup") from None
    booted = ev.Booted(ev.FORMAT, boot.mode, boot.policy, unclean, store.chain.torn_bytes)

    if "audit" in here:
        audit = Audit(home, store, may_block="gate" not in here)
        audit.destroy(erased)
        router.serve({core.Append: audit.append, core.Seal: audit.seal}, to=CORE)
        router.serve({core.Unseal: audit.unseal, core.Rotate: audit.rotate}, to=CORE)
        # So whatever was sealed before has its record by then, or will never have one.
        router.serve({core.Sign: partial(router.after_core, audit.sign)}, to=CORE)
        router.serve({core.Notes: audit.notes}, to=[*CORE, "gate", "tools"])
        await journal.record(booted)
    else:
        journal.apply(ev.Record(time.time_ns(), booted))

    door = await operator.listen(home, router, rights) if "capabilities" in here else None
    yield None
    if door:
        door.close()
    if "audit" in here:
        await journal.record(ev.Stopped())
        await audit.sign()
