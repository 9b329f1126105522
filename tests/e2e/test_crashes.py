import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import hkos
from hkos.placement import MODES
from tests.kernel import alive, eventually

REFUNDS = """
[agents.refunds]
tools = ["refund", "lookup"]
risk_budget = 1000
token_budget = 1000000
"""

EVERY_PROCESS = [(name, process) for name, mode in MODES.items() for process in mode.processes]


@pytest.mark.parametrize(("mode", "process"), [*EVERY_PROCESS, ("hybrid", "spawner")])
def test_kill_9_under_load_loses_nothing_that_was_acknowledged(boot, mode, process):
    kernel = boot(REFUNDS, mode)
    key, stop, written, paid = kernel.key("refunds"), threading.Event(), {}, set()

    def work(task, worker):
        for n in range(10**6):
            if stop.is_set():
                return
            name = f"{worker}-{n}"
            try:
                written[name] = task.mem_write(name, n)
                if n % 20 == 0:
                    task.irrev_commit("refund", {"amount": 0.5, "account": name}, key=name)
                    paid.add(name)
            except (hkos.Unavailable, hkos.InDoubt, hkos.ToolFailed):
                pass

    with hkos.connect(key) as task, ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, task, worker) for worker in range(4)]
        try:
            eventually(lambda: len(paid) >= 4)
            kernel.kill(process)
            before = len(paid)
            eventually(lambda: len(paid) >= before + 4)
        finally:
            stop.set()
        for worker in workers:
            worker.result()
        assert {name: task.mem_entry(name).version for name in written} == written

    assert len(set(written.values())) == len(written)
    assert len(set(kernel.paid())) == len(kernel.paid()) >= len(paid)
    budget = kernel.budget("agent refunds")
    assert budget["spent"] >= 0.5 * len(kernel.paid())
    assert budget["reserved"] == 0
    assert kernel.json("audit", "verify", "--payloads")["ok"]


def test_an_effect_cut_off_by_a_crash_is_in_doubt_and_not_rerun(boot, mode):
    kernel = boot(REFUNDS, mode)
    key, args = kernel.key("refunds"), {"amount": 600, "then": "wait"}
    with hkos.connect(key) as task, ThreadPoolExecutor() as pool:
        task.mem_write("note", "kept")
        paying = pool.submit(task.irrev_commit, "refund", args, key="A")
        eventually(kernel.paid)
        kernel.crash()
        with pytest.raises(hkos.InDoubt):
            paying.result()
        assert kernel.json("audit", "verify")["ok"]

        kernel.up()
        assert task.mem_read("note") == "kept"
        with pytest.raises(hkos.InDoubt):
            task.irrev_commit("refund", args, key="A")
        with pytest.raises(hkos.OverBudget):
            task.irrev_commit("refund", {"amount": 600}, key="B")
    assert len(kernel.paid()) == 1
    assert kernel.records("Booted")[-1]["event"]["unclean"]


def test_an_effect_outlives_a_restart_of_the_core(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task, ThreadPoolExecutor() as pool:
        paying = pool.submit(task.irrev_commit, "refund", {"amount": 6, "then": "wait"})
        eventually(kernel.paid)
        kernel.kill("core")
        (kernel.folder / "ledger" / "go").touch()
        assert paying.result() == {"paid": 6}
    assert [r["event"]["outcome"] for r in kernel.records("Settled")] == ["committed"]


def test_a_lease_counts_as_spent_after_a_crash_and_not_after_a_stop(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task:
        used = task.llm_infer("hello").usage.total_tokens
        kernel.down()
        assert kernel.budget("agent refunds", "tokens")["spent"] == used
        kernel.up()
        task.llm_infer("hello")
        leased = kernel.budget("agent refunds", "tokens")["reserved"]
        kernel.kill("fastpath")
        assert kernel.budget("agent refunds", "tokens")["spent"] == used + leased > 2 * used


def test_calls_fail_closed_while_the_core_hangs(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task:
        core = kernel.pids()["core"]
        os.kill(core, signal.SIGSTOP)
        try:
            with pytest.raises(hkos.Unavailable, match="away"):
                task.irrev_commit("refund", {"amount": 1})
        finally:
            os.kill(core, signal.SIGCONT)
        assert task.irrev_commit("refund", {"amount": 2}) == {"paid": 2}
    assert len(kernel.paid()) == 1
    eventually(lambda: kernel.budget("agent refunds")["left"] == 998)


def test_a_full_disk_refuses_the_call_and_loses_nothing(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task:
        task.mem_write("note", "kept")
        (segment,) = (kernel.home / "audit").iterdir()
        room = segment.stat().st_size + 10
        psutil.Process(kernel.pids()["core"]).rlimit(psutil.RLIMIT_FSIZE, (room, room))
        with pytest.raises(hkos.Unavailable):
            task.irrev_commit("refund", {"amount": 1})
        assert task.mem_read("note") == "kept"
    assert kernel.paid() == []
    assert "cannot be written" in (kernel.home / "kernel.log").read_text()
    assert kernel.json("audit", "verify")["ok"]


def test_nothing_outlives_a_killed_supervisor(boot, mode):
    kernel = boot(REFUNDS, mode)
    key = kernel.key("refunds")
    with hkos.connect(key) as task:
        task.tool_invoke("lookup", {"order": "A1"})
        task.mem_write("note", 1)
    supervisor = psutil.Process(kernel.json("status")["pid"])
    family = supervisor.children(recursive=True)
    supervisor.kill()
    kernel.up()
    eventually(lambda: not any(map(alive, family)))
    with hkos.connect(key) as task:
        assert task.mem_read("note") == 1


def test_a_cause_that_a_dying_core_lost_is_in_the_log_before_its_effect(boot):
    kernel = boot(REFUNDS)
    with hkos.connect(kernel.key("refunds")) as task:
        task.llm_infer("This takes a lease.")
        os.kill(kernel.pids()["core"], signal.SIGSTOP)
        task.llm_infer("The cause.")
        kernel.kill("core")
        task.irrev_commit("refund", {"amount": 1})
    story = [str(r["payloads"].get("prompt", r["event"]["type"])) for r in kernel.records()]
    assert any("The cause." in told for told in story[: story.index("Dispatched")])
