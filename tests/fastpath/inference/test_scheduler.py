from hkos_fastpath.inference import prefixes
from hkos_fastpath.inference.prefixes import Prefixes
from hkos_fastpath.inference.scheduler import Job, Scheduler

W, AGING = 50, 1000
LOW, NORMAL, HIGH, URGENT = range(4)
SYSTEM = b"s" * 5000


class Desk:
    def __init__(self, slots=100):
        self.prefixes, self.now, self.jobs = Prefixes(), 0, {}
        self.scheduler = Scheduler(self.prefixes, slots=slots, window_ns=W, aging_ns=AGING)

    def submit(self, name, text=b"short", domain="a", priority=NORMAL, streamed=True):
        blocks = self.prefixes.blocks(domain, text)
        self.jobs[name] = Job(domain, priority, self.now, len(text), blocks, streamed)
        self.scheduler.submit(self.jobs[name])

    def release(self, at=None):
        self.now = self.now if at is None else at
        names = {job: name for name, job in self.jobs.items()}
        return [names[job] for job in self.scheduler.release(now_ns=self.now)]

    def first_token(self, name):
        self.scheduler.first_token(self.jobs[name], now_ns=self.now)

    def finish(self, name):
        self.scheduler.finish(self.jobs[name])

    def one_by_one(self):
        order = []
        while released := self.release():
            order += released
            self.finish(*released)
        return order


def test_an_idle_backend_waits_for_nothing():
    desk = Desk()
    desk.submit("only", SYSTEM)
    assert desk.release() == ["only"]


def test_followers_wait_for_the_first_token_and_not_for_the_end():
    desk = Desk()
    for name in "abc":
        desk.submit(name, SYSTEM + name.encode() * 600)
    assert desk.release() == ["a"]
    assert desk.release(at=100 * W) == []
    desk.first_token("a")
    assert desk.release() == ["b", "c"]
    assert desk.jobs["b"].cold_bytes < 1000


def test_a_follower_leads_when_its_leader_fails():
    desk = Desk()
    for name in "abc":
        desk.submit(name, SYSTEM)
    desk.release()
    desk.finish("a")
    assert desk.release() == ["b"]


def test_nobody_follows_for_a_trifle_or_across_domains():
    desk = Desk()
    desk.submit("leader", SYSTEM)
    desk.submit("barely alike", SYSTEM[:300] + b"x" * 5000)
    desk.submit("other team", SYSTEM, domain="b")
    assert sorted(desk.release()) == ["barely alike", "leader", "other team"]
    desk.first_token("leader")
    desk.submit("third team", SYSTEM, domain="c")
    desk.release(at=W)
    assert desk.jobs["third team"].cached_blocks == 0


def test_the_window_gathers_behind_a_long_prefill_for_at_most_w():
    desk = Desk()
    desk.submit("long", SYSTEM)
    desk.release()
    desk.now = 10
    desk.submit("low", priority=LOW)
    assert (desk.release(), desk.scheduler.wake_ns) == ([], 10 + W)
    desk.now = 40
    desk.submit("normal")
    desk.submit("high", priority=HIGH)
    assert desk.release() == ["high"]
    assert desk.release(at=10 + W) == ["normal", "low"]


def test_the_window_closes_when_the_prefill_ends():
    desk = Desk()
    desk.submit("long", SYSTEM)
    desk.release()
    desk.submit("next")
    desk.first_token("long")
    assert desk.release() == ["next"]


def test_waiting_outweighs_priority_in_the_end():
    for domain in "ab":
        desk = Desk(slots=1)
        desk.submit("low", priority=LOW)
        for turn in range(100):
            desk.now = turn * AGING // 10
            desk.submit(turn, domain=domain, priority=URGENT)
            (released,) = desk.release()
            if released == "low":
                break
            desk.finish(released)
        assert desk.now == 3 * AGING


def test_a_flood_from_one_domain_alternates_with_another():
    desk = Desk(slots=1)
    for n in range(50):
        desk.submit(f"a{n}")
    for n in range(3):
        desk.submit(f"b{n}", domain="b")
    assert sorted(desk.one_by_one()[:6]) == ["a0", "a1", "a2", "b0", "b1", "b2"]


def test_a_job_that_is_withdrawn_never_starts():
    desk = Desk(slots=2)
    for name in ("leader", "follower", "stays"):
        desk.submit(name, SYSTEM)
    desk.release()
    desk.finish("follower")
    desk.first_token("leader")
    assert desk.release() == ["stays"]


def test_the_index_forgets_by_age_and_by_each_domains_own_quota(monkeypatch):
    monkeypatch.setattr(prefixes, "BLOCKS_PER_DOMAIN", 100)
    index = Prefixes()
    ours, theirs = index.blocks("a", SYSTEM), index.blocks("b", SYSTEM)
    index.remember("a", ours, now_ns=0)
    index.remember("b", theirs, now_ns=0)
    assert index.cached("a", index.blocks("a", SYSTEM[:1100] + b"x" * 900), now_ns=1) == 4
    for n in range(10):
        index.remember("a", index.blocks("a", b"%d" % n * 5000), now_ns=1)
    assert index.cached("a", ours, now_ns=1) == 0
    assert index.cached("b", theirs, now_ns=1) == len(theirs)
    assert index.cached("b", theirs, now_ns=prefixes.WARM_NS) == 0


def test_a_leader_that_is_not_streamed_is_followed_at_the_backends_best_pace():
    desk = Desk()
    desk.submit("earlier", b"e" * 5000, streamed=False)
    desk.release()
    desk.now = 10 * 5000
    desk.first_token("earlier")
    for name in ("leader", "follower"):
        desk.submit(name, SYSTEM, streamed=False)
    assert (desk.release(), desk.scheduler.wake_ns) == (["leader"], 20 * 5000)
    assert desk.release(at=20 * 5000) == ["follower"]


def test_a_job_starts_at_once_only_if_it_would_have_been_released():
    desk = Desk(slots=2)
    jobs = [
        Job("a", NORMAL, 0, 999, desk.prefixes.blocks("a", c * 999))
        for c in (b"a", b"a", b"b", b"c")
    ]
    assert [desk.scheduler.start_now(job) for job in jobs] == [True, False, True, False]
