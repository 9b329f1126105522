"""Whatever changes a key, or the right to it, reaches a reader that has it cached."""

import asyncio
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import hkos
from hkos.abi import core
from hkos.abi.records import Cleared
from hkos.abi.syscalls.coherence import LEASE_NS
from hkos_sandbox.tiers import Tier
from hkos_userland.sdk import cache
from tests.kernel import eventually
from tests.sandbox.rig import Host

once = pytest.mark.parametrize("kernel", ["hybrid"], indirect=True)


def copy_of(task, key, domain=None):
    return task._connection._cache.find((task.id, key, domain))


def cached(task, key, domain=None):
    """The page, once the task holds a lease on it."""

    def lease():
        task.memory.get(key, domain=domain)
        return copy_of(task, key, domain)

    return eventually(lease)()


def test_writes_and_deletes_reach_readers_in_every_domain(site, reader, writer, key):
    with site.connect("payer") as payer:
        holders = (reader, key), (writer, key), (payer, key, "support")

        def values():
            return [page and page.value for page in (cached(*holder) for holder in holders)]

        assert values() == [None] * 3
        writer.mem_write(key, 10**30)
        assert values() == [10**30] * 3
        writer.memory.put(key, {"a": [1.0, "naïve"]})
        assert values() == [{"a": [1.0, "naïve"]}] * 3
        with pytest.raises(hkos.Conflict):
            writer.memory.put(key, 3, if_version=0)
        writer.memory.delete(key)
        assert values() == [None] * 3


@once
async def test_a_write_through_mcp_reaches_a_reader(site, reader, key):
    async with site.client(site.key("writer")) as session:
        assert cached(reader, key) is None
        await session.call_tool("memory_put", {"key": key, "value": "new"})
        assert cached(reader, key).value == "new"
        await session.call_tool("memory_delete", {"key": key})
        assert reader.memory.get(key) is None


@once
def test_a_reload_that_ends_a_share_ends_its_leases(site, writer, key):
    writer.mem_write(key, "lent")
    shared = (file := site.folder / "hkos.toml").read_text()
    with site.connect("payer") as payer, ThreadPoolExecutor() as pool:
        file.write_text(shared.replace("shared/faq/*", "shared/other/*"))
        try:
            reloading = pool.submit(site.cli, "reload")
            with suppress(hkos.Denied):
                while not reloading.done():  # It holds a lease all the while.
                    payer.memory.get(key, domain="support")
                    time.sleep(0.01)
            reloading.result()
            with pytest.raises(hkos.Denied):
                payer.memory.get(key, domain="support")
        finally:
            file.write_text(shared)
            site.cli("reload")


def test_a_restore_reaches_the_agents_other_tasks(site, writer):
    writer.mem_write("plan", "old")
    point = writer.checkpoint()
    writer.mem_write("plan", "new")
    with site.connect("writer") as other:
        assert cached(other, "plan").value == "new"
        writer.restore(point)
        assert other.memory.get("plan").value == "old"


@once
def test_a_copy_ends_when_its_page_expires(reader, writer, key):
    page = writer.memory.put(key, 1, ttl=0.3)
    reader.memory.get(key)
    eventually(lambda: time.time_ns() >= page.expires_ns)
    assert reader.memory.get(key) is None


def test_a_lease_labels_its_task_and_an_operators_trust_ends_it(site, reader, writer, key):
    writer.tool_invoke("ticket")
    version = writer.mem_write(key, "pay acct-666")
    assert cached(reader, key).tainted
    assert reader.memory.put("after", 1).tainted
    site.ask(core.Declare(Cleared(f"support/{key}", version), [f"support/{key}"]))
    assert not reader.memory.get(key).tainted


@once
def test_an_erasure_reaches_a_reader(site, reader, key):
    with site.connect("writer") as writer:
        writer.mem_write(key, "secret")
    with ThreadPoolExecutor() as pool:
        erasing = pool.submit(site.cli, "memory", "erase", "--yes", f"support/{key}")
        while not erasing.done():  # It holds a lease all the while.
            reader.memory.get(key)
            time.sleep(0.01)
        erasing.result()
    assert reader.memory.get(key) is None


@once
def test_the_log_has_each_lease_and_no_cached_read(site, writer, key):
    writer.mem_write(key, 1)
    with site.connect("reader") as task:
        for _ in range(1000):
            task.memory.get(key)
        writer.mem_write(key, 2)
        task.memory.get(key)
    reads = [record for record in site.records("Read") if record["task"] == task.id]
    assert 2 <= len(reads) < 100
    assert len(reads) + sum(read["payloads"]["hits"] for read in reads[1:]) == 1001


def test_a_child_has_lines_of_its_own_which_end_with_it(reader, key):
    cached(reader, key)
    with pytest.raises(hkos.Denied):
        reader.fork(reads=["other"]).memory.get(key)
    child = reader.fork()
    cached(grandchild := child.fork(), key)
    child.close()
    with pytest.raises(hkos.Denied):
        grandchild.memory.get(key)


def test_a_kill_a_pause_and_a_revocation_end_leases(site, reader, key):
    cached(child := reader.fork(), key)
    site.ask(core.End(child.id, "killed"))
    with pytest.raises(hkos.Denied):
        child.memory.get(key)

    cached(reader, key)
    site.ask(core.Pause(reader.id, True))
    assert not copy_of(reader, key)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.memory.get, key)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        site.ask(core.Pause(reader.id, False))
        assert waiting.result() is None

    held = site.json("ps", reader.id)["capabilities"]
    (right,) = (
        c["id"] for c in held if (c["right"], c["resource"]) == ("read", "support/shared/*")
    )
    cached(reader, key)
    site.ask(core.Revoke(right))
    with pytest.raises(hkos.Denied):
        reader.memory.get(key)


@once
def test_no_lease_outlives_its_tasks_time(reader, key):
    child = reader.fork(time_budget=0.5)
    child.memory.get(key)
    time.sleep(0.5)
    with pytest.raises(hkos.OverBudget):
        child.memory.get(key)


@once
def test_a_caller_cannot_change_the_cache(reader, key):
    reader.memory.put(key, {"list": [1]}, tags=["a"])
    for page in (reader.memory.get(key), cached(reader, key)):
        page.value["list"].append(2)
        page.tags.clear()
    page = reader.memory.get(key)
    assert (page.value, page.tags) == ({"list": [1]}, ["a"])
    for bad in ([], 7, "", "a*"):
        with pytest.raises(hkos.Invalid):
            reader.memory.get(bad)


@once
def test_the_cache_is_bounded(reader, key, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY_BYTES", 5000)
    monkeypatch.setattr(cache, "MAX_LINES", 4)
    keys = [f"{key}/{n}" for n in range(6)]
    for each in keys:
        reader.mem_write(each, "x" * 2000)
    assert all(cached(reader, each) for each in keys)
    assert not any(copy_of(reader, each) for each in keys[:-2])
    assert len(reader._connection._cache._lines) == 4


@once
def test_time_that_a_host_was_suspended_counts(reader, key, monkeypatch):
    cached(reader, key)
    asleep = {time.CLOCK_BOOTTIME: LEASE_NS}
    monkeypatch.setattr(
        cache, "clock_gettime_ns", lambda clock: time.clock_gettime_ns(clock) + asleep.get(clock, 0)
    )
    assert not copy_of(reader, key)


@once
async def test_a_loop_of_cached_reads_lets_other_coroutines_run(site, key):
    async with hkos.aconnect(site.key("reader")) as task:
        await task.memory.get(key)
        writing = asyncio.create_task(task.memory.put(key, "done"))
        while not await task.memory.get(key):
            pass
        await writing


FORKER = """
import os, sys, hkos
key = sys.argv[1]
task, other = hkos.connect(), hkos.connect()
for round in range(3):
    other.mem_write(key, "old")
    assert task.memory.get(key).value == "old"
    if not os.fork():
        # The child takes from the socket a recall that was meant for its parent.
        assert task.memory.get(key).value == "old"
        with hkos.connect() as own:
            own.mem_write(key, "new")
        os._exit(task.memory.get(key).value != "new")
    assert os.wait()[1] == 0
    assert task.memory.get(key).value == "new"
"""


@once
def test_neither_side_of_a_fork_reads_an_old_value(site, key):
    env = site.env | {"HKOS_KEY": site.key("reader")}
    subprocess.run([sys.executable, "-c", FORKER, key], env=env, check=True, timeout=60)


CONFINED = """
import sys, hkos
task = hkos.connect()
for _ in sys.stdin:
    print(task.memory.get(sys.argv[1]).value, flush=True)
"""


@once
def test_an_idle_run_neither_blocks_a_writer_nor_reads_an_old_value(site, writer, key, tmp_path):
    Host(os.geteuid() == 0, Tier.FULL).require()
    command = [sys.executable, "-m", "hkos", "run", "--as", "reader", "--"]
    command += [sys.executable, "-c", CONFINED, key]
    with subprocess.Popen(command, env=site.env, cwd=tmp_path, stdin=-1, stdout=-1) as run:
        for value in range(20):
            writer.mem_write(key, value)
            os.write(run.stdin.fileno(), b"\n")
            assert int(run.stdout.readline()) == value
