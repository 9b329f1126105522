"""The pager's mechanism and policies, with no kernel."""

import math
from itertools import pairwise
from random import Random

import pytest
from msgspec import json, msgpack

from hkos.abi.errors import Denied, Invalid, KernelError, OverBudget
from hkos_fastpath.context.paging.locality import SPAN
from hkos_fastpath.context.paging.pager import Pager, State
from hkos_fastpath.context.paging.policies import BUILT_IN, LRU, UTILITY, Policy, Utility
from hkos_fastpath.context.paging.ranking import RENEWED
from hkos_fastpath.context.paging.slots import Now, Slot
from hkos_policies.schema import EVICTIONS


def made(window=30, policy=LRU, names="abcdefgh", **options):
    pager = Pager(window, policy, **options)
    for name in names:
        pager.map(name, 10)
    return pager


def play(pager, steps):
    evicted = []
    for names in steps:
        evicted += pager.use(names).evicted + pager.step()
    return "".join(evicted)


def test_the_configuration_knows_every_policy():
    assert tuple(BUILT_IN) == EVICTIONS


@pytest.mark.parametrize(
    ("policy", "steps", "evicted"),
    [
        ("lru", "abccbade", "cb"),
        ("fifo", "abccbade", "ab"),
        ("lfu", "aaabbcde", "cd"),
        ("clock", "abccbade", "ab"),  # All have a second chance, so the hand goes right round.
        ("clock", "abcade", "bc"),
        ("weighted-lru", "abccbade", "cb"),
    ],
)
def test_whom_each_policy_evicts(policy, steps, evicted):
    assert play(made(policy=BUILT_IN[policy]), steps) == evicted


@pytest.mark.parametrize("policy", ["weighted-lru", "utility"])
def test_an_important_page_outlasts_newer_ones(policy):
    pager = made(35, BUILT_IN[policy])
    pager.map("a", 10, importance=1)
    assert play(pager, "abcde") == "bc"


@pytest.mark.parametrize(
    "worse",
    [{"used_step": 0}, {"uses": 0}, {"phase": 0}, {"tokens": 50}, {"tainted": True}],
)
def test_each_term_of_the_utility_counts(worse):
    usual = {"name": "a", "tokens": 10, "used_step": 5, "uses": 3, "phase": 1}
    now = Now(step=6, phase=1, target=1000, thrashing=False)
    assert Utility()(Slot(**usual | worse), now) < Utility()(Slot(**usual), now)


def test_utility_falls_back_to_lru_while_it_thrashes_and_then_returns():
    pager = made(35, UTILITY)
    play(pager, "bcdefgh" * 2)
    pager.map("a", 10, importance=1)
    assert pager.stats().thrashing
    assert play(pager, "abcd").endswith("a")
    play(pager, "d" * 20)
    assert not pager.stats().thrashing
    assert "a" not in play(pager, "aefg")


def test_utility_sweeps_cold_pages_from_a_nearly_full_context_but_no_prefetched_one():
    pager = made(80, UTILITY)
    play(pager, ["abcdefg"])
    assert pager.prefetch("h")
    assert play(pager, "g" * (SPAN - 1)) == ""
    assert play(pager, "g" * 5) == "a"


def test_ring_0_stays():
    pager = made()
    pager.map("rules", 10, ring=0)
    play(pager, "abcdefgh")
    pager.unpin("rules")
    with pytest.raises(Denied, match="never evicted"):
        pager.evict(["h", "rules"])
    with pytest.raises(Denied, match="cannot leave"):
        pager.map("rules", 10, ring=2)
    assert list(pager.resident) == ["rules", "g", "h"]


def test_a_pin_lasts_for_its_steps():
    pager = made(20)
    pager.pin("a", steps=3)
    with pytest.raises(Denied, match="unpin it first"):
        pager.evict("a")
    assert play(pager, "bcd") == "bc"
    assert play(pager, "e") == "a"


@pytest.mark.parametrize(
    ("call", "error", "said"),
    [
        (lambda p: p.pin("cd"), OverBudget, "40 tokens, past the context budget of 30"),
        (lambda p: p.map("a", 21), OverBudget, "31 tokens, past"),
        (lambda p: p.map("rules", 11, ring=0), OverBudget, "31 tokens, past"),
        (lambda p: p.use("cd"), OverBudget, "20 are pinned"),
        (lambda p: p.map("big", 11, load=True), OverBudget, "compact"),
        (lambda p: p.use("dz"), Invalid, "'z' is not in this context"),
    ],
)
def test_a_refusal_changes_nothing(call, error, said):
    pager = made(1000, target=30)
    pager.pin("ab")
    pager.use("c")
    before = pager.snapshot()
    with pytest.raises(error, match=said):
        call(pager)
    assert pager.snapshot() == before


def test_the_six_faults_are_told_apart():
    pager = made(20)
    assert pager.use("ab").faults == {"a": "compulsory", "b": "compulsory"}
    assert pager.use("a", missed=True).faults == {}  # No prompt has held it yet.
    pager.evict("b")
    pager.step()
    assert pager.use("ab", missed=True).faults == {"a": "silent", "b": "capacity"}
    pager.outdate("a", "stale")
    pager.outdate("b", "conflict")
    assert pager.use("ab").faults == {"a": "stale", "b": "conflict"}
    assert pager.use("ab").faults == {}
    pager.count("semantic")
    once = dict.fromkeys(["capacity", "conflict", "semantic", "stale", "silent"], 1)
    assert pager.stats().tally.faults == {"compulsory": 2, **once}
    assert pager.stats().fault_rate == 0.7


def test_a_prefetch_takes_only_free_room_and_goes_first():
    pager = made(40)
    pager.use("a")
    assert not pager.prefetch("b", confidence=0.2)
    assert [pager.prefetch(name) for name in "bcde"] == [True, True, True, False]
    assert pager.use("b").faults == {}
    assert pager.use("e").evicted == ["c"]
    assert pager.revoke() == ["d"]
    assert pager.use("d").faults == {"d": "compulsory"}


@pytest.mark.parametrize(("batch", "breaks"), [(0, 90), (0.5, 15)])
def test_batches_keep_the_prefix(batch, breaks):
    names = [str(n) for n in range(100)]
    pager, prompts = made(100, names=names, batch=batch), [[]]
    for name in names:
        play(pager, [[name]])
        prompts.append(list(pager.resident))
    assert sum(prompts[n + 1][:-1] != prompts[n] for n in range(100)) == breaks


def test_a_calibrated_target_follows_the_working_set():
    names = [str(n) for n in range(60)]
    pager = made(640, names=names, target="auto")
    play(pager, [names, *[names[:6]] * (SPAN + 2)])
    assert (pager.target, len(pager.resident)) == (80, 8)
    play(pager, [names[:30]] * 2)
    assert (pager.target, len(pager.resident)) == (400, 30)


def test_a_phase_is_detected_when_the_pages_change_and_only_then():
    random, pager = Random(0), made(10_000, names=map(str, range(400)))
    for phase in range(4):
        for _ in range(60):
            play(pager, [[str(100 * phase + n) for n in random.sample(range(20), 4)]])
        assert pager.stats().phase == phase
    pager.begin_phase()
    play(pager, [[str(n)] for n in range(50)])
    assert pager.stats().phase == 4


def test_the_statistics():
    pager = made(50)
    pager.pin("h")
    play(pager, ["ab", *"a" * (SPAN + 1)])
    last = pager.stats(last_steps=1)  # Only now is b, a third of the context, stale.
    assert (last.hit_rate, last.pollution) == (1, pytest.approx(1 / 3))
    assert last.effective_hit_rate == pytest.approx(2 / 3)
    whole = pager.stats()
    assert (whole.hit_rate, whole.thrash_rate) == (13 / 15, 1 / 14)
    assert (whole.utilization, whole.working_set_tokens, whole.pinned_tokens) == (0.6, 10, 10)
    assert (whole.tally.sent_tokens, whole.tally.loaded_tokens) == (14 * 30, 30)


def test_a_snapshot_is_restored_within_the_new_budget():
    pager = made(40)
    pager.pin("ab")
    play(pager, "cd")
    assert made(30).restore(pager.snapshot()) == ["c"]
    with pytest.raises(OverBudget, match="unpin"):
        made(10).restore(pager.snapshot())


def fail(page, now):
    raise RuntimeError


@pytest.mark.parametrize("score", [fail, lambda *_: "a", lambda *_: None, lambda *_: math.nan])
def test_a_policy_that_fails_gives_way_to_lru(score):
    pager = made(policy=Policy("mine", score))
    assert play(pager, "abccbade") == "cb"
    assert pager.stats().policy == "lru"


def test_a_policy_cannot_pick_a_pinned_page():
    pager = made(policy=Policy("mine", lambda page, _: -math.inf if page.name in "ar" else 0))
    pager.map("r", 10, ring=0)
    pager.pin("a")
    assert play(pager, "bcde") == "bcd"


def act(pager, random):
    """One call at random: what it gave, or why it was refused."""
    name, *more = (str(random.randrange(30)) for _ in range(3))
    tokens, ring = random.randrange(40), random.choice([0, *[1, 2, 3] * 5])
    calls = [
        *[lambda: pager.map(name, tokens, ring=ring, load=tokens % 2 == 0)] * 4,
        *[lambda: pager.use([name, *more[: tokens % 3]], missed=ring == 1)] * 6,
        *[pager.step] * 4,
        lambda: pager.pin([name], steps=tokens % 5 or None),
        lambda: pager.unpin(name),
        lambda: pager.evict([name]),
        lambda: pager.prefetch(name),
        lambda: pager.outdate(name, "stale"),
        lambda: pager.unmap(name),
    ]
    try:
        return random.choice(calls)()
    except KernelError as error:
        return str(error)


@pytest.mark.parametrize("policy", BUILT_IN)
@pytest.mark.parametrize("options", [{}, {"target": "auto"}, {"target": 150, "batch": 0.3}])
def test_any_calls_keep_the_rules_and_copies_behave_alike(policy, options):
    pager, random = Pager(200, BUILT_IN[policy], **options), Random(1)
    for seed in range(20):
        pager.step()
        before, child = pager.snapshot(), pager.fork()
        twin, codec = Pager(200, BUILT_IN[policy], **options), (json, msgpack)[seed % 2]
        twin.restore(codec.decode(codec.encode(before), type=State))
        seeds = [random.random() for _ in range(50)]
        forked = [act(child, Random(each)) for each in seeds]
        assert pager.snapshot() == before
        for each, expected in zip(seeds, forked, strict=True):
            assert act(pager, Random(each)) == act(twin, Random(each)) == expected
            slots, stats = pager.slots.values(), pager.stats()
            assert pager.resident == {slot.name: slot for slot in slots if slot.resident}
            assert all(slot.resident for slot in slots if slot.pinned)
            assert stats.pinned_tokens == sum(slot.tokens for slot in slots if slot.pinned)
            assert stats.resident_tokens == sum(s.tokens for s in pager.resident.values())
            assert stats.resident_tokens <= pager.budget
    assert pager.stats().tally.evictions > 20


def test_a_step_scores_few_of_10000_pages_and_every_score_is_renewed_in_time():
    scored = []

    def score(page, now):
        scored.append(page.name)
        return -1 if page.name == "9000" and now.step > 1 else page.used

    names = [str(n) for n in range(10_100)]
    pager = made(100_000, Policy("mine", score), names)
    play(pager, [names[:10_000], names[10_000:10_001]])
    pager.begin_phase()
    play(pager, [names[10_001:10_002]])
    assert "9000" not in pager.resident  # A new phase renews them all.
    scored.clear()
    for last, name in pairwise(names[10_001:]):
        before = len(scored)
        play(pager, [[last, name]])
        assert len(scored) - before <= RENEWED + 2
    assert set(pager.resident) - set(scored) == {names[-1]}
