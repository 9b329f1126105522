"""One model's scheduler, joined to the clock."""

import asyncio
import time
from collections import defaultdict

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.prefixes import Prefixes
from hkos_fastpath.inference.scheduler import Job, Scheduler
from hkos_policies.schema import Kernel, Model

ENGINE_SLOTS, SERVER_SLOTS = 16, 1024
MAX_JOBS_PER_DOMAIN = 8192


class Lane:
    def __init__(self, model: Model, kernel: Kernel) -> None:
        self._prefixes, self._caches = Prefixes(), model.prefix_cache
        self._scheduler = Scheduler(
            self._prefixes,
            slots=model.max_concurrent or (SERVER_SLOTS if model.url else ENGINE_SLOTS),
            window_ns=int(kernel.window_ms * 1e6),
            aging_ns=int(kernel.aging_ms * 1e6),
        )
        self.turns: dict[Job, asyncio.Future[None]] = {}
        """What to await, for each job that could not start at once."""
        self._jobs = defaultdict[str, int](int)
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, domain: str, priority: int, text: bytes, *, streamed: bool = True) -> Job:
        """Whatever happens next, call `leave`."""
        if self._jobs[domain] >= MAX_JOBS_PER_DOMAIN:
            raise Unavailable(
                f'domain "{domain}" has {MAX_JOBS_PER_DOMAIN} requests waiting; retry'
            )
        blocks = self._prefixes.blocks(domain, text) if self._caches else []
        job = Job(domain, priority, time.monotonic_ns(), len(text), blocks, streamed)
        self._jobs[domain] += 1
        if not self._scheduler.start_now(job):
            self.turns[job] = asyncio.get_running_loop().create_future()
            self._scheduler.submit(job)
            self._release()
        return job

    def first_token(self, job: Job) -> None:
        self._scheduler.first_token(job, now_ns=time.monotonic_ns())
        if not self._scheduler.idle:
            self._release()

    def leave(self, job: Job) -> None:
        self.turns.pop(job, None)
        self._jobs[job.domain] -= 1
        self._scheduler.finish(job)
        if not self._scheduler.idle:
            self._release()

    def _release(self) -> None:
        for job in self._scheduler.release(now_ns=(now_ns := time.monotonic_ns())):
            if not self.turns[job].cancelled():
                self.turns[job].set_result(None)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if wake_ns := self._scheduler.wake_ns:
            wait_s = max(0.001, (wake_ns - now_ns) / 1e9)
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._release)
