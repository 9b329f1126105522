"""Decides when each request goes to one backend. No I/O, and no text: only lengths and hashes.

Order.    Higher priority first. Waiting `aging_ns` is worth one level, so nothing starves. At one
          level, the domain that has been served least goes next.
Window.   While the backend is busy with a long cold prompt, a newcomer would only queue behind it
          there. So it waits here, for at most W, where something more urgent can still pass it.
Leaders.  Requests that share a cold prefix would each compute it. Instead one leads, and the rest
          follow at its first token, when the prefix is cached. A leader that is not streamed shows
          no first token, so its prefix is presumed cached once the backend's best pace allows.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hkos_fastpath.inference.prefixes import ENDS, Prefixes

HIGH, URGENT = 2, 3
WORTH_FOLLOWING = 2
"""Blocks. Sharing less than this saves less than the wait would cost."""
LONG_PREFILL_BYTES = 2048
SLOWEST_NS_PER_BYTE = 1_000_000
"""The pace that is presumed of a backend until it has shown a better one."""


@dataclass(eq=False, slots=True)
class Job:
    domain: str
    priority: int
    queued_ns: int
    size_bytes: int
    blocks: list[int]
    streamed: bool = True
    started_ns: int = 0
    cached_blocks: int = 0
    cold_bytes: int = 0
    leads: Sequence[int] = ()
    followers: list["Job"] = field(default_factory=list)
    finished: bool = False


class Scheduler:
    def __init__(self, prefixes: Prefixes, *, slots: int, window_ns: int, aging_ns: int) -> None:
        self._prefixes, self._slots = prefixes, slots
        self._window_ns, self._aging_ns = window_ns, aging_ns
        self._queues: dict[str, list[tuple[int, int, Job]]] = {}
        self._served: dict[str, int] = defaultdict(int)
        self._running: set[Job] = set()
        self._long_prefills: set[Job] = set()
        self._leaders: dict[int, Job] = {}
        self._unseen: set[Job] = set()
        """Leaders that have followers, and are not streamed."""
        self._ns_per_byte = SLOWEST_NS_PER_BYTE
        self._arrivals = self._floor = self._window_ends_ns = 0
        self.wake_ns: int | None = None
        """When to call `release` again, if nothing else has happened by then."""

    def start_now(self, job: Job) -> bool:
        """Start `job` if nothing waits and nothing would hold it. Otherwise, `submit` it."""
        if self._queues or self._long_prefills or len(self._running) >= self._slots:
            return False
        if self._leader_of(job, job.queued_ns):
            return False
        self._start(job, job.queued_ns)
        return True

    @property
    def idle(self) -> bool:
        """Whether `release` has nothing to do."""
        return not (self._queues or self._unseen)

    def submit(self, job: Job) -> None:
        if not self._queues:
            self._window_ends_ns = job.queued_ns + self._window_ns
        # All jobs age alike, so the heap never needs re-sorting.
        rank, self._arrivals = job.queued_ns - job.priority * self._aging_ns, self._arrivals + 1
        heapq.heappush(self._queues.setdefault(job.domain, []), (rank, self._arrivals, job))

    def release(self, *, now_ns: int) -> list[Job]:
        """The jobs to start now, in order."""
        for leader in [job for job in self._unseen if self._presumed_ns(job) <= now_ns]:
            self._cached(leader, now_ns)
        gathering = bool(self._long_prefills) and now_ns < self._window_ends_ns
        released, wakes = [], []
        while self._queues and len(self._running) < self._slots:
            queue = min(self._queues.values(), key=lambda queue: self._turn(queue[0][2], now_ns))
            job = queue[0][2]
            if gathering and job.priority < HIGH:
                wakes.append(self._window_ends_ns)
                break
            heapq.heappop(queue)
            if not queue:
                del self._queues[job.domain]
            if not job.finished and not self._follow(job, now_ns):
                self._start(job, now_ns)
                released.append(job)
        wakes += map(self._presumed_ns, self._unseen)
        self.wake_ns = min(wakes) if wakes else None
        return released

    def first_token(self, job: Job, *, now_ns: int) -> None:
        """For a job that is not streamed, this is its whole reply."""
        if job.cold_bytes >= LONG_PREFILL_BYTES:
            # The best pace yet, let slip a little each time, since backends change.
            shown = (now_ns - job.started_ns) // job.cold_bytes
            self._ns_per_byte = min(shown, self._ns_per_byte * 9 // 8 + 1)
        self._cached(job, now_ns)

    def finish(self, job: Job) -> None:
        """The job is over: done, failed or withdrawn, whether or not it ever started."""
        job.finished = True
        self._running.discard(job)
        self._step_down(job)

    def _cached(self, job: Job, now_ns: int) -> None:
        self._prefixes.remember(job.domain, job.blocks, now_ns=now_ns)
        self._step_down(job)

    def _presumed_ns(self, job: Job) -> int:
        return job.started_ns + job.cold_bytes * self._ns_per_byte

    def _turn(self, job: Job, now_ns: int) -> tuple[int, int]:
        level = min(URGENT, job.priority + (now_ns - job.queued_ns) // self._aging_ns)
        # A domain earns no credit by being idle.
        return -level, max(self._served[job.domain], self._floor)

    def _leader_of(self, job: Job, now_ns: int) -> Job | None:
        job.cached_blocks = self._prefixes.cached(job.domain, job.blocks, now_ns=now_ns)
        job.cold_bytes = job.size_bytes - ENDS[job.cached_blocks]
        shared = job.cached_blocks + WORTH_FOLLOWING - 1
        return self._leaders.get(job.blocks[shared]) if shared < len(job.blocks) else None

    def _follow(self, job: Job, now_ns: int) -> bool:
        leader = self._leader_of(job, now_ns)
        if leader:
            leader.followers.append(job)
            if not leader.streamed:
                self._unseen.add(leader)
        return leader is not None

    def _start(self, job: Job, now_ns: int) -> None:
        self._running.add(job)
        job.started_ns = now_ns
        self._floor = max(self._served[job.domain], self._floor)
        self._served[job.domain] = self._floor + job.cold_bytes
        job.leads = job.blocks[job.cached_blocks + WORTH_FOLLOWING - 1 :]
        self._leaders.update(dict.fromkeys(job.leads, job))
        if job.streamed and job.cold_bytes >= LONG_PREFILL_BYTES:
            self._long_prefills.add(job)

    def _step_down(self, job: Job) -> None:
        """If `job` failed, its prefix is still cold, and the first of its followers will lead."""
        self._long_prefills.discard(job)
        self._unseen.discard(job)
        for block in job.leads:
            if self._leaders.get(block) is job:
                del self._leaders[block]
        job.leads = ()
        for follower in job.followers:
            self.submit(follower)
        job.followers.clear()
