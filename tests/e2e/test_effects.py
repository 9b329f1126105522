import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import hkos
from tests.kernel import eventually

REFUNDS = """
[agents.refunds]
tools = ["lookup", "refund"]
risk_budget = 1000
"""


async def test_200_concurrent_refunds_of_99_against_1000_run_10_times(boot, mode):
    kernel = boot(REFUNDS, mode)
    key = kernel.key("refunds")
    tasks = await asyncio.gather(*(hkos.aconnect(key) for _ in range(20)))
    calls = (tasks[n % 20].irrev_commit("refund", {"amount": 99}, key=f"{n}") for n in range(200))
    results = await asyncio.gather(*calls, return_exceptions=True)
    await asyncio.gather(*(task.close() for task in tasks))

    assert results.count({"paid": 99}) == len(kernel.paid()) == 10
    refusals = [result for result in results if isinstance(result, hkos.OverBudget)]
    assert len(refusals) == 190
    assert "agent refunds has 10 of 1000 risk left" in str(refusals[0])
    assert kernel.budget("agent refunds")["spent"] == 990
    assert len(kernel.records("Refused")) == 190


def test_a_key_pays_once_across_threads_tasks_and_restarts(boot, mode):
    kernel = boot(REFUNDS, mode)
    key = kernel.key("refunds")
    with hkos.connect(key) as task, ThreadPoolExecutor(16) as pool:
        calls = pool.map(lambda _: task.irrev_commit("refund", {"amount": 5}, key="A"), range(32))
        assert list(calls) == [{"paid": 5}] * 32
    kernel.down()
    kernel.up()
    with hkos.connect(key) as task:
        assert task.tool_invoke("refund", {"amount": 5}, key="A") == {"paid": 5}
        with pytest.raises(hkos.Invalid, match="used for another call"):
            task.irrev_commit("refund", {"amount": 6}, key="A")
    assert len(kernel.paid()) == 1
    assert kernel.budget("agent refunds")["spent"] == 5


def test_how_an_effect_ends_decides_what_it_costs(boot, mode):
    kernel = boot(REFUNDS, mode)
    with hkos.connect(kernel.key("refunds")) as task:
        with pytest.raises(hkos.ToolFailed, match="card has expired"):
            task.irrev_commit("refund", {"amount": 100, "then": "decline"}, key="A")
        with pytest.raises(hkos.ToolFailed, match="colour"):
            task.irrev_commit("refund", {"amount": 100, "colour": "red"}, key="A")
        assert kernel.budget("agent refunds")["left"] == 1000

        for _ in range(2):
            with pytest.raises(hkos.InDoubt) as doubt:
                task.irrev_commit("refund", {"amount": 100, "then": "raise"}, key="A")
        assert doubt.value.id == kernel.records("Dispatched")[-1]["call"]
        assert kernel.budget("agent refunds")["left"] == 900
    assert len(kernel.paid()) == 1


async def test_a_caller_that_times_out_gets_the_result_on_its_retry(boot, mode):
    kernel = boot(REFUNDS, mode)
    args = {"amount": 7, "then": "wait"}
    async with hkos.aconnect(kernel.key("refunds")) as task:
        first = asyncio.create_task(task.tool_invoke("refund", args, key="A"))
        await asyncio.to_thread(eventually, kernel.paid)
        first.cancel()
        retry = asyncio.create_task(task.irrev_commit("refund", args, key="A"))
        await task.mem_read("a round trip, so that both have arrived")
        (kernel.folder / "ledger" / "go").touch()
        assert await retry == {"paid": 7}
    assert len(kernel.paid()) == 1


def test_a_price_that_is_no_amount_changes_nothing(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task:
        for args in ({"amount": -1}, {"amount": "5"}, {"amount": None}, {"amount": 1e300}, {}):
            with pytest.raises(hkos.Denied):
                task.irrev_commit("refund", args)
        with pytest.raises(hkos.Invalid):
            task.irrev_commit("refund", {"amount": float("nan")})
    assert kernel.paid() == []
    assert kernel.budget("agent refunds")["left"] == 1000


def test_a_charge_must_fit_at_every_level(boot):
    kernel = boot("""
        [kernel]
        risk_budget = "100/day"
        [domains.a]
        risk_budget = 60
        [domains.b]
        [agents.one]
        domain = "a"
        tools = ["refund"]
        [agents.two]
        domain = "b"
        tools = ["refund"]
    """)
    with hkos.connect(kernel.key("one")) as one, hkos.connect(kernel.key("two")) as two:
        child = one.fork(risk_budget=10)
        grandchild = child.fork()
        grandchild.irrev_commit("refund", {"amount": 10})
        for task, amount, level in (
            (grandchild, 1, child.id),
            (one, 51, "domain a"),
            (two, 91, "host"),
        ):
            with pytest.raises(hkos.OverBudget, match=level):
                task.irrev_commit("refund", {"amount": amount})
        two.irrev_commit("refund", {"amount": 90})
    assert len(kernel.paid()) == 2


def test_causes_are_in_the_log_before_their_effect(boot, mode):
    kernel = boot(REFUNDS, mode)
    with hkos.connect(kernel.key("refunds")) as task:
        task.tool_invoke("lookup", {"order": "A1"})
        task.llm_infer("Refund it?")
        task.irrev_commit("refund", {"amount": 1})
    kinds = [record["event"]["type"] for record in kernel.records()]
    story = ["Invoked", "Inferred", "Reserved", "Dispatched", "Settled"]
    assert [kind for kind in kinds if kind in story] == story


def test_a_key_does_not_pay_again_when_its_agent_changes_domain(boot):
    kernel = boot(REFUNDS)
    key = kernel.key("refunds")
    with hkos.connect(key) as task:
        task.irrev_commit("refund", {"amount": 5}, key="A")
    kernel.down()
    path = kernel.folder / "hkos.toml"
    path.write_text(
        path.read_text().replace("[agents.refunds]", '[agents.refunds]\ndomain = "new"')
    )
    kernel.up()
    with hkos.connect(key) as task, pytest.raises(hkos.Invalid, match="another call"):
        task.irrev_commit("refund", {"amount": 5}, key="A")
    assert len(kernel.paid()) == 1


def test_a_result_taints_the_tree_though_the_child_that_asked_has_ended(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task, ThreadPoolExecutor() as pool:
        child = task.fork()
        paying = pool.submit(child.irrev_commit, "refund", {"amount": 1, "then": "wait"})
        eventually(kernel.paid)
        child.close()
        (kernel.folder / "ledger" / "go").touch()
        task.mem_write("receipt", paying.result())
        assert task.mem_entry("receipt").labels == ["untrusted"]
