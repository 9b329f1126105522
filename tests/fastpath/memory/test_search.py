"""The context service's search, over a ledger and a model that a test can stall and break."""

import asyncio
import itertools
import time
import zlib

import pytest
from msgspec import Raw, json
from msgspec.structs import replace

from hkos.abi import core
from hkos.abi.errors import Conflict, Invalid, Unavailable
from hkos.abi.pages import About
from hkos.placement import MODES
from hkos.router import Router
from hkos_fastpath.calls import Forget, Put
from hkos_fastpath.memory import embedder, index, mirror, words
from hkos_fastpath.memory.cache import Cache
from hkos_fastpath.memory.calls import VECTOR, Embed, Filters, Search, Vectorize
from hkos_fastpath.memory.service import SearchService
from hkos_fastpath.settings import Settings
from hkos_policies.schema import Config, Memory

OWN, SHARED = "d/a/", "d/shared/"
SYNONYMS = {"puppy": "dog", "automobile": "car"}


class Rig:
    def __init__(self, mark="", **memory):
        self.entries, self.versions = {}, itertools.count(1)
        self.scans, self.embedded, self.fault = 0, [], None
        self.scanning, self.answering = asyncio.Event(), asyncio.Event()
        self.scanning.set()
        self.answering.set()
        self.restart(mark, **memory)

    def restart(self, mark="", **memory):
        router = Router(MODES["macro"], "kernel")
        router.serve({core.Write: self._write, core.Scan: self._scan, core.Load: self._load})
        router.serve({Vectorize: self._vectorize})
        config = Config(memory=Memory(server="s" if mark else None, **memory))
        SearchService(router, Cache(router), Settings(config, {}, {}, embedder=mark))
        self.call = router.call

    async def put(self, key, value, by="t", labels=(), expires_ns=0, embed=False, **about):
        text = None if value is None else json.encode(value)
        if embed and (vector := await self.call(Embed("d", text))):
            about["kernel"] = {VECTOR: Raw(vector)}
        key, self.labels = key if "/" in key else OWN + key, dict.fromkeys(labels, "c")
        write = core.Write("c", by, key, text, None, json.encode(About(**about)), expires_ns)
        return await self.call(Put(write))

    async def search(self, query, k=10, within=(OWN, SHARED), readable=("d/*",), **filters):
        search = Search("c", "t", "d", query, k, [*within], [*readable], Filters(**filters))
        return await self.call(search)

    async def keys(self, *arguments, **options):
        found = await self.search(*arguments, **options)
        return [hit.key.removeprefix(OWN) for hit in found.hits]

    async def _write(self, call):
        if call.if_version is not None:
            raise Conflict("it has moved")
        stamp = self.labels, call.task, time.time_ns(), call.expires_ns
        written = core.Value(None, next(self.versions), *stamp)
        self.entries[call.key] = replace(written, json=call.json, about=call.about)
        return written

    async def _load(self, call):
        entry = self.entries.get(call.key)
        return entry if entry and entry.json else core.Value(None, 0, {})

    async def _scan(self, call):
        keys = sorted(k for k in self.entries if k.startswith(call.prefix) and k > call.after)
        page = {key: await self._load(core.Load("c", "t", key)) for key in keys[:256]}
        self.scans += 1
        await self.scanning.wait()
        return page

    async def _vectorize(self, call):
        self.embedded += call.texts
        await self.answering.wait()
        if self.fault:
            raise self.fault
        if any("poison" in text for text in call.texts):
            raise Invalid("too long")
        vectors = [[0.0] * 64 for _ in call.texts]
        for vector, text in zip(vectors, call.texts, strict=True):
            for word in text.split():
                vector[zlib.crc32(SYNONYMS.get(word, word).encode()) % 64] += 1
        return vectors


@pytest.fixture
async def rig():
    return Rig()


@pytest.fixture
async def hybrid():
    return Rig("model")


async def until(check):
    async with asyncio.timeout(30):
        while not await check():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("value", "query"),
    [
        ("She was running late", "runs"),
        ({"customer": {"allergy": ["nuts"]}}, "allergies"),
        ([1, {"order": 48213}], "48213"),
        ("客户对花生过敏", "谁对花生过敏"),
        ("我的猫很可爱", "猫"),
        ("東京タワーに行きました", "タワー"),
        ("ลูกค้าแพ้ถั่ว", "แพ้ถั่ว"),
        ("Café in der Straße", "CAFE strasse"),
        ("Доставка завтра", "доставка"),
        ("The Who", "who"),
        ("sha " + "ab12" * 16, "ab12" * 16),
    ],
)
async def test_any_json_in_any_language_is_found(rig, value, query):
    await rig.put("x", value)
    await rig.put("y", "something else 别的东西")
    assert await rig.keys(query) == ["x"]


async def test_a_key_a_tag_and_a_summary_are_searched_too(rig):
    await rig.put("invoice", 1)
    await rig.put("y", 2, tags=["billing"])
    await rig.put("z", 3, summary="a refund")
    found = [await rig.keys(query) for query in ("invoice", "billing", "refund")]
    assert found == [["invoice"], ["y"], ["z"]]


@pytest.mark.parametrize("query", ['"pear', "-pear", "NOT pear", "row:0 pear", "pear^(", "\0pear*"])
async def test_a_query_is_never_syntax(rig, query):
    await rig.put("x", "apple")
    await rig.put("y", "pear")
    assert await rig.keys(query) == ["y"]
    assert await rig.keys("* ?") == []


@pytest.mark.parametrize(("query", "k"), [(" ", 1), ("x" * 40_000, 1), ("x", 0), ("x", 1001)])
async def test_a_search_past_its_limits_is_refused(rig, query, k):
    with pytest.raises(Invalid):
        await rig.search(query, k)


@pytest.mark.parametrize("others", [0, 150])
async def test_filters_come_before_the_cut(rig, monkeypatch, others):
    """With many others that pass, it has to look deeper, and not name the rows."""
    monkeypatch.setattr(words, "DEPTH", 8)
    monkeypatch.setattr(words, "ENOUGH", 2)
    weak = "a report, among a great many other words"
    await rig.put("old", weak, labels=["untrusted"])
    began = time.time_ns()
    for n in range(300):
        await rig.put(f"n{n}", "report report", labels=["untrusted"], tags=["a"])
    ended = time.time_ns()
    await rig.put("new", weak, kind="procedural", tags=["a", "b"])
    for n in range(others):
        await rig.put(f"next{n}", "other", kind="working", tags=["a", "b"])
    assert {"old", "new"}.isdisjoint(await rig.keys("report", 2))
    assert await rig.keys("report", 2, until_ns=began) == ["old"]
    for narrowed in (
        {"since_ns": ended},
        {"kinds": ["procedural", "working"]},
        {"tags": ["a", "b"]},
        {"trusted_only": True},
        {"within": [f"{OWN}ne"]},
        {"readable": [f"{OWN}ne*"]},
        {"readable": [f"{OWN}new", f"{OWN}absent"]},
    ):
        assert await rig.keys("report", 2, **narrowed) == ["new"], narrowed


async def test_a_long_prefix_is_matched_whole(rig):
    for last in "ab":
        await rig.put("客" * 20 + last, "report")
    assert await rig.keys("report", within=[OWN + "客" * 20 + "a"]) == ["客" * 20 + "a"]
    assert await rig.keys("report", within=[OWN + "客\0"]) == []


async def test_what_a_caller_may_not_read_has_no_bearing_on_its_scores(rig):
    await rig.put(f"{SHARED}faq/1", "merger talks")
    await rig.put(f"{SHARED}faq/2", "lunch menu")
    lent = {"readable": [f"{SHARED}faq/*"]}
    before = await rig.search("merger lunch", **lent)
    for key in (f"{SHARED}secret", "d/b/secret", "e/shared/faq/3"):
        await rig.put(key, "merger")
    assert await rig.search("merger lunch", **lent) == before
    assert await rig.keys("merger") == [f"{SHARED}secret", f"{SHARED}faq/1"]


async def test_a_word_is_as_rare_in_a_small_namespace_as_in_a_large_one(rig):
    for n in range(50):
        await rig.put(f"n{n}", "weekly report" if n < 5 else "weekly news")
    await rig.put(f"{SHARED}x", "zebra news")
    assert await rig.keys("zebra report", 1) == [f"{SHARED}x"]


async def test_it_follows_writes_deletions_and_expiry_with_no_new_scan(rig):
    await rig.put("x", "apple")
    assert await rig.keys("apple") == ["x"]
    scans, written = rig.scans, await rig.put("x", "pear")
    assert await rig.keys("apple") == []
    assert (await rig.search("pear")).hits[0].version == written.version
    await rig.put("x", None)
    await rig.put("y", "pear", expires_ns=time.time_ns() + 10**12)
    await rig.put("z", "pear", expires_ns=time.time_ns() + 10**8)
    await rig.search("pear")
    await asyncio.sleep(0.1)
    with pytest.raises(Conflict):
        await rig.call(Put(core.Write("c", "t", f"{OWN}y", b"1", if_version=99)))
    assert await rig.keys("pear") == ["y"]
    assert rig.scans == scans


@pytest.mark.parametrize("stale", [f"{OWN}x", f"{OWN}*", "d/*", "*"])
async def test_what_is_erased_is_gone(rig, stale):
    await rig.put("x", "apple")
    await rig.put("y", "apple tart")
    assert await rig.keys("apple") == ["x", "y"]
    del rig.entries[f"{OWN}x"]
    await rig.call(Forget([stale]))
    assert await rig.keys("apple") == ["y"]


async def test_writes_during_a_scan_win_and_a_search_cut_short_loses_nothing(rig, monkeypatch):
    monkeypatch.setattr(mirror, "QUEUED_BYTES", 1)
    for key in "xyz":
        await rig.put(key, "apple")
    rig.scanning.clear()
    searches = [asyncio.ensure_future(rig.keys("apple")) for _ in range(2)]
    await until(lambda: asyncio.sleep(0, rig.scans))
    searches[1].cancel()
    await rig.put("x", None)
    await rig.put("y", "pear")
    rig.scanning.set()
    assert await searches[0] == ["z"]
    await rig.call(Forget(["*"]))
    rig.scanning.clear()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(rig.search("apple"), 0.05)
    rig.scanning.set()
    assert sorted(await rig.keys("apple pear")) == ["y", "z"]


async def test_a_reply_is_found_by_its_question_within_one_episode(rig):
    await rig.put("before", "goodbye", by="other", kind="episodic")
    await rig.put("question", "Which wine goes with fish?", kind="episodic")
    await rig.put("between", "hello", by="other", kind="episodic")
    await rig.put("note", "unrelated", kind="working")
    await rig.put("reply", "A Chablis.", kind="episodic", labels=["untrusted"])
    assert await rig.keys("wine") == ["question", "reply"]
    assert await rig.keys("wine", trusted_only=True) == ["question"]
    assert await rig.keys("chablis", trusted_only=True) == []


async def test_a_tag_that_the_query_names_counts_for_more_than_a_mention(rig):
    await rig.put("hers", "likes tea", tags=["Ann Lee"])
    await rig.put("his", "Ann Lee likes tea")
    assert await rig.keys("does Ann Lee like tea") == ["hers", "his"]


async def test_indexes_make_way_and_one_too_large_is_refused():
    rig = Rig(index_mb=1)
    for namespace in (OWN, SHARED):
        await rig.put(f"{namespace}x", "word " * 120_000)
    for namespace in (OWN, SHARED, OWN):
        scans = rig.scans
        assert len(await rig.keys("word", within=[namespace])) == 1
        assert rig.scans > scans
    await rig.put("y", "word " * 120_000)
    for _ in range(2):
        scans = rig.scans
        with pytest.raises(Unavailable, match="index_mb"):
            await rig.search("word", within=[OWN])
        assert rig.scans == scans
    assert await rig.keys("word", within=[SHARED]) == [f"{SHARED}x"]


async def test_an_index_worn_by_rewriting_is_built_again(rig, monkeypatch):
    monkeypatch.setattr(index, "SPARE_ROWS", 3)
    await rig.search("count", within=[OWN])
    scans = rig.scans
    for n in range(8):
        await rig.put("x", {"count": n})
        assert await rig.keys("count", within=[OWN]) == ["x"]
    assert rig.scans > scans


async def test_without_a_model_it_says_so(rig):
    await rig.put("x", "dog", embed=True)
    found = await rig.search("dog")
    assert (len(found.hits), found.vectors, rig.embedded) == (1, False, [])
    assert "no embedding model" in found.note


async def test_stored_vectors_outlast_a_restart_but_not_a_change_of_model(hybrid):
    await hybrid.put("x", "puppy", embed=True)
    await hybrid.put("y", "automobile", embed=True)
    for mark, again in (("model", set()), ("another", {"puppy", "automobile"})):
        hybrid.restart(mark)
        hybrid.embedded.clear()
        found = await hybrid.search("dog", 1)
        assert (found.hits[0].key, found.vectors, found.note) == (f"{OWN}x", True, "")
        assert set(hybrid.embedded) == {"dog", *again}


async def test_a_backlog_is_embedded_around_a_text_that_the_model_refuses(hybrid):
    await hybrid.put("x", "puppy")
    for n in range(100):
        await hybrid.put(f"n{n}", "poison" if n == 50 else "automobile")

    async def caught_up():
        return (await hybrid.search("dog")).note.endswith(": 1")

    await until(caught_up)
    assert await hybrid.keys("dog", 1) == ["x"]
    assert await hybrid.keys("poison", 1) == ["n50"]


async def test_a_stalled_model_is_waited_for_once(hybrid, monkeypatch):
    monkeypatch.setattr(embedder, "WRITE_S", 0.05)
    monkeypatch.setattr(embedder, "QUERY_S", 0.05)
    hybrid.answering.clear()
    for key in "xyz":
        await hybrid.put(key, "puppy", embed=True)
    found = await hybrid.search("puppy")
    assert (len(found.hits), found.vectors, hybrid.embedded) == (3, False, ["puppy"])
    assert "not answering" in found.note
    hybrid.answering.set()

    async def recovered():
        return len(await hybrid.keys("dog")) == 3

    await until(recovered)


async def test_a_model_that_is_down_is_named_and_tried_again(hybrid, monkeypatch):
    monkeypatch.setattr(embedder, "RETRY_S", 0)
    hybrid.fault = Unavailable("the server is down")
    await hybrid.put("x", "puppy", embed=True)
    found = await hybrid.search("puppy")
    assert (len(found.hits), found.vectors) == (1, False)
    assert "the server is down" in found.note
    hybrid.fault = None
    await until(lambda: hybrid.keys("dog"))
