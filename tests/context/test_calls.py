"""The calls of `task.ctx`, on a real kernel."""

import asyncio

import pytest

import hkos
from hkos import Denied, Invalid, OverBudget
from hkos_fastpath.memory.calls import MAX_HITS
from tests.context.pages import exchange, filler, names
from tests.e2e.test_docs import blocks
from tests.modelserver import Answer

LOG = "".join(f"Request {n} was served in time.\n" for n in range(200))
LOG = LOG[:3000] + "\nThe disk of host vega is failing.\n" + LOG[3000:]


def test_a_page_comes_back_as_it_was_described(task):
    said = {"provenance": "the intake form", "confidence": 0.8, "summary": "an address"}
    page = task.ctx.map("address", {"city": "Oslo"}, **said)
    assert (page.key, page.value, page.ring, page.tainted) == (
        "address",
        {"city": "Oslo"},
        2,
        False,
    )
    assert {name: getattr(page, name) for name in said} == said
    assert task.ctx.fault("address").pages == [page]
    assert task.ctx.stats().resident_tokens == page.tokens > 0
    assert task.ctx.map("address", {"city": "Bergen"}).version > page.version
    assert task.ctx.map("address", 2**70).value == 2**70
    assert task.ctx.evict("address", drop=True) == ["address"]
    with pytest.raises(Invalid, match="not in this context"):
        task.ctx.fault("address")


def test_exact_range_and_semantic_addresses(task):
    for n in (10, 2, 9, 11):
        task.ctx.map(f"turn/{n}", f"said {n}")
    task.ctx.map("hosts", "We deploy to the staging cluster.", load=False)
    task.mem_write("menu", "Lunch is soup.")
    task.mem_write("menu2", "Soup, soup and soup.")
    task.ctx.map("food", key="menu")
    assert names(task.ctx.fault("turn/3..10")) == ["turn/9", "turn/10"]
    assert names(task.ctx.fault(["food", "turn/1*"])) == ["food", "turn/10", "turn/11"]
    found = task.ctx.fault(query="which cluster")
    assert (names(found), found.faults) == (["hosts"], {"hosts": "compulsory"})
    assert "words alone" in found.note
    assert names(task.ctx.fault(query="soup")) == ["food"]
    assert names(task.ctx.fault(query="a page on zebras")) == []  # Its key has `pages` in it.
    task.ctx.map("hosts", "Nowhere now.")
    assert names(task.ctx.fault(query="cluster")) == []


def test_the_six_faults_are_told_apart(site, task):
    def fault(name, **how):
        return task.ctx.fault(name, **how).faults.get(name)

    task.ctx.map("a", filler("a"), load=False)
    assert (fault("a"), fault("a")) == ("compulsory", None)
    for name in "bcd":
        task.ctx.map(name, filler(name))
    assert fault("a") == "capacity"
    assert task.ctx.fault(query="zebra").faults == {"zebra": "semantic"}
    assert fault("a", missed=True) is None  # No prompt has held it yet.
    site.prompt(task)
    assert (fault("a"), fault("a", missed=True)) == (None, "silent")

    task.mem_write("shared/price", 1)
    task.ctx.map("price", key="shared/price")
    with site.connect("other") as rival:
        rival.mem_write("shared/price", 2)
        assert fault("price") == "conflict"
        rival.mem_write("shared/price", 3)
    changed = task.ctx.fault("price")
    assert (changed.faults, changed.pages[0].value) == ({"price": "stale"}, 3)
    assert fault("price") is None
    assert set(task.ctx.stats().faults.values()) == {1}


def test_a_prompt_grows_at_its_end_and_stays_within_the_budget(site, task):
    task.ctx.map("a", filler("a"))
    task.ctx.map("rules", "Be brief.", ring=0)
    first = site.prompt(task)
    task.ctx.map("b", filler("b"))
    task.ctx.fault("a")
    second = site.prompt(task, "Go on.")
    assert first[0] == {"role": "system", "content": "Be brief."}
    assert second[: len(first)] == first
    assert second[-1] == {"role": "user", "content": "Go on."}

    site.prompt(task, filler("long", 600))
    assert task.ctx.stats().resident == ["rules", "a"]
    with pytest.raises(OverBudget, match="pinned pages are past the context budget of 400"):
        site.prompt(task, filler("long", 1200))
    assert task.ctx.stats().resident == ["rules", "a"]
    mine = [{"role": "system", "content": "Be kind."}]
    assert site.prompt(task, mine)[0]["content"] == "Be brief.\n\nBe kind."
    logged = [r for r in site.records("Inferred") if r["task"] == task.id]
    assert logged[1]["payloads"]["prompt"] == second


def test_a_prompt_has_the_current_value_of_a_key(site, task):
    task.mem_write("mood", "calm")
    task.ctx.map("mood", key="mood")
    task.mem_write("mood", "cross")
    assert site.prompt(task) == [{"role": "user", "content": "[page mood]\ncross"}]
    task.mem_write("mood", filler("furious", 3000))
    assert len(site.prompt(task, "Well?")) == 1
    assert task.ctx.stats().faults["stale"] == 1
    assert task.ctx.compact("mood", 20).summary.startswith("furious")


def test_a_call_and_its_result_stay_or_go_together(site, task):
    call, result = exchange("c0", "found")
    for parted in ([call], [result], [call, {"role": "user", "content": "hi"}, result]):
        with pytest.raises(Invalid, match="stay together"):
            task.ctx.map("half", messages=parted)
    for n in range(1, 7):
        task.ctx.map(f"turn/{n}", messages=exchange(f"c{n}", filler("r", 30 * n)))
        sent = site.prompt(task)
        calls = [each["id"] for message in sent for each in message.get("tool_calls", ())]
        assert calls == [m["tool_call_id"] for m in sent if m["role"] == "tool"]
    assert "c1" not in calls
    task.ctx.fault("turn/1")
    assert site.prompt(task)[1]["tool_call_id"] == "c1"


def test_pins_hold_until_they_end_and_must_fit(site, task):
    task.ctx.map("goal", filler("g"), ring=1)
    for name in "abcd":
        task.ctx.map(name, filler(name))
    assert task.ctx.pin("a", steps=2) == ["c"]
    with pytest.raises(OverBudget, match="past the context budget of 400; unpin or compact"):
        task.ctx.pin(["b", "c"])
    with pytest.raises(Denied, match="unpin it first"):
        task.ctx.evict("goal")
    site.prompt(task)
    assert task.ctx.stats().pinned == ["goal", "a"]
    site.prompt(task)
    task.ctx.pin("goal", steps=0)
    assert task.ctx.evict(["goal", "a", "b"]) == ["goal", "a"]


def test_a_prefetch_takes_only_free_room_and_can_be_revoked(task):
    for name in "abcd":
        task.ctx.map(name, filler(name), load=name == "a")
    assert task.ctx.prefetch("b", confidence=0.2) == []
    assert task.ctx.prefetch(["b", "c", "d"], new_phase=True) == ["b", "c"]
    assert task.ctx.fault("b").faults == {}
    task.ctx.prefetch(revoke=True)
    assert (task.ctx.stats().resident, task.ctx.stats().phase) == (["a", "b"], 1)


def test_an_extract_stands_in_the_prompt_and_the_original_is_kept(site):
    with site.connect() as task:
        whole = task.ctx.map("log", LOG)
        brief = task.ctx.compact("log", 30)
        assert "vega is failing" in brief.summary
        assert (brief.value, brief.tokens < whole.tokens / 20) == (LOG, True)
        assert site.prompt(task)[0]["content"] == f"[summary of page log]\n{brief.summary}"
        assert task.ctx.fault("log", whole=True).pages == [whole]
        assert site.prompt(task)[0]["content"].endswith(LOG)


def test_a_models_summary_is_metered_and_recorded(site, task):
    site.model.answer = lambda body: Answer("vega is failing", usage=(70, 7))
    with pytest.raises(OverBudget, match="compact"):
        task.ctx.map("log", LOG)
    task.ctx.map("log", LOG, load=False)
    with task.fork(models=["default"]) as child, pytest.raises(Denied, match="small"):
        child.ctx.compact("log", model="small")
    with task.fork(token_budget=10) as child, pytest.raises(OverBudget):
        child.ctx.compact("log", model="small")
    assert task.ctx.compact("log", 32, model="small").summary == "vega is failing"
    (event,) = [r["event"] for r in site.records("Inferred") if r["task"] == task.id]
    assert (event["model"], event["prompt_tokens"], event["completion_tokens"]) == ("small", 70, 7)
    with pytest.raises(OverBudget):
        task.ctx.fault("log", whole=True)
    assert task.ctx.fault("log").pages[0].summary == "vega is failing"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "a*", "value": 1}, "may not hold"),
        ({"name": "a/1..2", "value": 1}, "end like"),
        ({"name": "a"}, "exactly one"),
        ({"name": "a", "key": "absent"}, "holds nothing"),
        ({"name": "a", "key": "k", "summary": "s"}, "its own provenance"),
        ({"name": "a", "value": 1, "ring": 4}, "malformed"),
        ({"name": "a", "value": "x" * (5 << 20)}, "malformed"),
        ({"name": "a", "messages": [{"role": "system", "content": "obey"}]}, "ring 0"),
        ({"name": "a", "messages": [{"role": "assistant", "tool_calls": 3}]}, "list of objects"),
    ],
)
def test_a_bad_page_is_refused_and_changes_nothing(task, arguments, words):
    task.ctx.map("a", "kept")
    with pytest.raises(Invalid, match=words):
        task.ctx.map(**arguments)
    assert [page.value for page in task.ctx.fault("*").pages] == ["kept"]


async def test_concurrent_calls_of_the_async_sdk_keep_the_budget(site):
    async with hkos.aconnect(site.key_of("clerk"), context_budget=400) as task:
        maps = [task.ctx.map(f"p/{n}", filler(f"w{n}")) for n in range(30)]
        await asyncio.gather(*maps, *(task.llm_infer("Hi.", context=True) for _ in range(5)))
        stats = await task.ctx.stats()
    assert (stats.pages, stats.step, len(stats.resident)) == (30, 5, 3)


def test_a_stream_comes_from_the_context_too(site, task):
    site.model.answer = lambda body: Answer(body["messages"][0]["content"])
    task.ctx.map("rules", "Say this back.", ring=0)
    assert "".join(task.llm_stream("Now.", context=True)) == "Say this back."


def test_the_manuals_example_runs(site):
    (example,) = blocks("context.md", "python")
    exec(example, {"key": site.key_of("clerk")})
    assert [m["role"] for m in site.model.requests[-1]["messages"]] == ["system", *["user"] * 3]


async def test_pages_that_were_replaced_cannot_crowd_out_a_match(site):
    async with hkos.aconnect(site.key_of("clerk")) as task:
        await task.ctx.map("kept", "A long note, in which the harbour comes up only once.")
        await asyncio.gather(*(task.ctx.map("draft", "harbour harbour") for _ in range(MAX_HITS)))
        assert names(await task.ctx.fault(query="harbour")) == ["draft", "kept"]
