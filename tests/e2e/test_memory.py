import asyncio

import pytest

import hkos

TEAMS = """
[domains.support]
shares = [{ to = "billing", memory = ["shared/faq/*"] }]
[domains.billing]
[agents.reader]
domain = "support"
tools = ["lookup", "refund"]
risk_budget = 10
[agents.writer]
domain = "support"
[agents.payer]
domain = "billing"
"""


def test_memory_is_the_agents_and_shared_keys_are_the_domains(boot, mode):
    kernel = boot(TEAMS, mode)
    reader, writer, payer = (hkos.connect(kernel.key(a)) for a in ("reader", "writer", "payer"))
    with reader, writer, payer:
        keys = ("notes", "shared/plan", "shared/faq/hours")
        versions = [writer.mem_write(key, {"of": key, "text": "naïve 你好"}) for key in keys]
        assert versions == [1, 2, 3]
        assert reader.mem_read("notes", "nothing") == "nothing"
        assert reader.mem_read("../writer/notes") is None
        assert reader.mem_read("shared/plan") == {"of": "shared/plan", "text": "naïve 你好"}
        assert payer.mem_read("shared/plan") is None
        assert payer.mem_read("shared/faq/hours", domain="support")["of"] == "shared/faq/hours"
        with pytest.raises(hkos.Denied):
            payer.mem_read("shared/plan", domain="support")
        with pytest.raises(hkos.Invalid):
            payer.mem_read("writer/notes", domain="support")
    reads = [(r["agent"], r["event"]["key"]) for r in kernel.records("Read")]
    assert len(reads) == 5
    assert {("reader", "support/shared/plan"), ("payer", "support/shared/faq/hours")} < set(reads)


async def test_compare_and_swap_loses_no_update(boot, mode):
    key = boot(TEAMS, mode).key("writer")

    async def count():
        async with hkos.aconnect(key) as task:
            done = 0
            while done < 10:
                entry = await task.mem_entry("n")
                try:
                    await task.mem_write("n", (entry.value or 0) + 1, if_version=entry.version)
                    done += 1
                except hkos.Conflict:
                    pass

    await asyncio.gather(*(count() for _ in range(8)))
    async with hkos.aconnect(key) as task:
        assert await task.mem_read("n") == 80


def test_restore_puts_memory_back_but_not_spending_keys_or_taint(boot, mode):
    kernel = boot(TEAMS, mode)
    key = kernel.key("reader")
    with hkos.connect(key) as task:
        task.mem_write("step", 1)
        point = task.checkpoint({"next": 2})
        task.mem_write("step", 2)
        last = task.mem_write("draft", "x")
        task.irrev_commit("refund", {"amount": 10}, key="A")

        assert task.restore(point) == {"next": 2}
        assert (task.mem_read("step"), task.mem_read("draft")) == (1, None)
        assert task.mem_entry("step").version > last
        task.irrev_commit("refund", {"amount": 10}, key="A")
        with pytest.raises(hkos.OverBudget):
            task.irrev_commit("refund", {"amount": 1})
        assert kernel.json("ps")[0]["labels"] == ["untrusted"]
        task.mem_write("step", 3)
    kernel.down()
    kernel.up()
    with hkos.connect(key) as task, hkos.connect(kernel.key("writer")) as stranger:
        with pytest.raises(hkos.Invalid, match="no checkpoint"):
            stranger.restore(point)
        assert task.restore(point) == {"next": 2}
        assert task.mem_read("step") == 1
    assert len(kernel.paid()) == 1


def test_taint_follows_content_through_forks_and_memory(boot, mode):
    kernel = boot(TEAMS, mode)
    with hkos.connect(kernel.key("reader")) as reader, hkos.connect(kernel.key("writer")) as writer:
        reader.mem_write("shared/clean", 1)
        order = reader.fork().tool_invoke("lookup", {"order": "A1"})
        reader.fork().mem_write("shared/order", order)

        assert writer.mem_entry("shared/clean").labels == []
        assert writer.mem_entry("shared/order").labels == ["untrusted"]
        writer.mem_write("summary", "copied")
        assert writer.mem_entry("summary").labels == ["untrusted"]
    (source,) = kernel.records("Invoked")
    assert kernel.records("Wrote")[1]["labels"] == {"untrusted": source["call"]}


async def test_many_children_that_read_a_tainted_key_at_once_taint_their_tree_once(boot):
    kernel = boot(TEAMS)
    with hkos.connect(kernel.key("reader")) as reader:
        reader.mem_write("shared/order", reader.tool_invoke("lookup", {"order": "A1"}))
    async with hkos.aconnect(kernel.key("writer")) as task:
        children = await asyncio.gather(*(task.fork() for _ in range(50)))
        await asyncio.gather(*(child.mem_read("shared/order") for child in children))
    assert [record["agent"] for record in kernel.records("Tainted")] == ["reader", "writer"]
