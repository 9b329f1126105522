"""`task.memory`, against a real kernel in each mode."""

import asyncio

import pytest

import hkos
from tests.kernel import MODES, eventually
from tests.memory.conftest import opened


@pytest.fixture(scope="module", params=MODES)
def office(request, tmp_path_factory):
    with opened(tmp_path_factory.mktemp("office"), request.param) as kernel:
        yield kernel


def keys(pages):
    return [page.key for page in pages]


def test_a_page_comes_back_as_it_was_put_and_shares_its_key_with_mem_read(office):
    with office.task("plain") as task:
        value, about = {"n": 2**70}, {"summary": "s", "provenance": "p", "confidence": 0.5}
        put = task.memory.put("same/a", value, kind="procedural", tags=["t"], **about)
        assert (put.value, put.tags, put.writer, put.ring) == (value, ["t"], task.id, 1)
        assert (put.summary, put.provenance, put.confidence) == ("s", "p", 0.5)
        assert [put] == [task.memory.get("same/a")] == task.memory.list("same/")
        assert task.mem_read("same/a") == value
        version = task.mem_write("same/a", None)
        plain = task.memory.get("same/a")
        assert (plain.version, plain.value, plain.kind, plain.deleted) == (
            version,
            None,
            None,
            False,
        )
        assert task.memory.get("same/b") is None


def test_versions_are_compared_kept_and_deleted(office):
    with office.task("plain") as task:
        first = task.memory.put("cas", "one", if_version=0)
        second = task.memory.put("cas", "two", if_version=first.version)
        for stale in (0, first.version):
            with pytest.raises(hkos.Conflict):
                task.memory.put("cas", "lost", if_version=stale)
            with pytest.raises(hkos.Conflict):
                task.memory.delete("cas", if_version=stale)
        gone = task.memory.delete("cas", if_version=second.version)
        assert gone.deleted
        assert task.memory.get("cas") is None
        assert task.memory.list("cas") == task.memory.search("two", prefix="cas").pages == []
        assert task.memory.history("cas") == [gone, second, first]
        assert task.memory.history("cas", before=gone.version, limit=1) == [second]


def test_each_kind_has_its_meaning(office):
    with office.task("plain") as task:
        working = task.memory.put("kind/w", 1, kind="working")
        assert round((working.expires_ns - working.written_ns) / 3600e9) == 24
        told = [task.memory.append(n, prefix="kind/log/") for n in range(3)]
        assert task.memory.list("kind/", kind="episodic") == told
        assert told[0].expires_ns is None
        with pytest.raises(hkos.Conflict):
            task.memory.put(told[0].key, "rewritten", kind="episodic")


def test_what_has_expired_is_gone_from_every_call(office):
    with office.task("plain") as task:
        task.memory.put("brief", "mayfly")
        task.memory.put("brief", "mayfly", ttl=0.2)
        eventually(lambda: task.memory.get("brief") is None)
        assert task.memory.history("brief") == task.memory.list("brief") == []
        assert task.memory.search("mayfly").pages == []
        assert task.memory.put("brief", "anew", if_version=0).expires_ns is None


def test_a_listing_goes_through_own_and_shared_keys_in_order(office):
    async def work():
        async with hkos.aconnect(key=office.key_of("plain")) as task:
            names = [f"{area}{n:03}" for area in ("sa/", "shared/n", "sz/") for n in range(20)]
            names += [f"sz/{n}" for n in range(100, 350)]  # More than one scan gives.
            for at in range(0, len(names), 50):
                puts = (task.memory.put(n, 0, tags=[n[-1]]) for n in names[at : at + 50])
                await asyncio.gather(*puts)
            found = []
            while more := await task.memory.list(
                "s", tags=["9"], limit=7, after=found[-1] if found else ""
            ):
                found += keys(more)
            assert found == [name for name in names if name.endswith("9")]

    asyncio.run(work())


def test_large_pages_come_a_few_at_a_time(office):
    with office.task("weak") as task:
        for n in range(4):
            task.memory.put(f"large/{n}", "x" * (3 << 20))
        assert keys(task.memory.list("large/")) == ["large/0", "large/1", "large/2"]
        assert keys(task.memory.list("large/", after="large/2")) == ["large/3"]


def test_a_child_and_another_domain_learn_nothing_beyond_their_grants(office):
    with office.task("strong") as task, office.task("teller") as teller:
        for key in (
            "open/a",
            "openly",
            "one",
            "hidden",
            "shared/faq/a",
            "shared/rates",
            "shared/x",
        ):
            task.memory.put(key, "walrus")
        with task.fork(reads=["open/*", "one"], writes=["open/*"]) as child:
            assert keys(child.memory.list()) == ["one", "open/a"]
            assert sorted(keys(child.memory.search("walrus").pages)) == ["one", "open/a"]
            assert child.memory.append(1, prefix="open/").key.startswith("open/")
            for barred in (
                lambda: child.memory.get("hidden"),
                lambda: child.memory.history("hidden"),
                lambda: child.memory.list("hid"),
                lambda: child.memory.search("walrus", prefix="shared/"),
                lambda: child.memory.delete("one"),
                lambda: child.memory.append(1),
            ):
                with pytest.raises(hkos.Denied):
                    barred()
        lent = ["shared/faq/a", "shared/rates"]
        assert teller.memory.list() == teller.memory.search("walrus").pages == []
        assert keys(teller.memory.list(domain="shop")) == lent
        assert sorted(keys(teller.memory.search("walrus", domain="shop").pages)) == lent
        with pytest.raises(hkos.Denied):
            teller.memory.history("shared/x", domain="shop")
        with pytest.raises(hkos.Denied):
            task.memory.list(domain="bank")
    reads = [r for r in office.records("Read") if r["task"] == teller.id]
    assert {f"shop/{key}" for key in lent} <= {record["event"]["key"] for record in reads}


@pytest.mark.parametrize(
    "bad",
    [
        lambda memory: memory.put("a*", 1),
        lambda memory: memory.put("a", float("nan")),
        lambda memory: memory.put("a", 1, kind="semantic"),
        lambda memory: memory.put("a", 1, ttl=0),
        lambda memory: memory.put("a", 1, tags="tag"),
        lambda memory: memory.list("a\n"),
        lambda memory: memory.list(limit=1001),
        lambda memory: memory.list("own/", domain="bank"),
        lambda memory: memory.search(" "),
    ],
)
def test_bad_input_is_refused_and_stores_nothing(office, bad):
    with office.task("plain") as task:
        with pytest.raises(hkos.Invalid):
            bad(task.memory)
        assert task.memory.get("a") is None
