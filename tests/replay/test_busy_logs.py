"""A real log never differs from its replay, however its calls raced."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import hkos
from hkos.abi import core
from hkos.abi import records as ev
from hkos_userland.forensics.replay.again import replay
from hkos_userland.forensics.replay.calls import Untold
from tests.e2e.doors import API_ERRORS, Doors
from tests.kernel import MODES
from tests.replay.rig import calling, desk, pay

NARROWER = (
    *('risk = "args.amount"', 'risk = "args.amount * 2"'),
    *("args.amount > 500", "args.amount > 5"),
    *('"lookup", "pay", "ticket", "payroll"', '"pay", "payroll"'),
    *("observe = true", "observe = false"),
    *("2000/hour", "2500/day"),
)


def act(kernel, task, door, dice):
    amount, account = dice.choice([1, 7, 13, 90, 600]), dice.choice(["house-1", "acct-666"])
    key = dice.choice([None, f"{amount} {account}"])

    def ruled():
        if isinstance(held := pay(task, amount, account, key=key), hkos.ApprovalPending):
            kernel.order(core.Rule(held.id, dice.random() < 0.9))
            pay(task, amount, account, key=key)

    def forked():
        with task.fork(tools=["pay"], risk_budget=8, token_budget=5) as child:
            pay(child, amount)
            child.llm_infer("more words than it can pay for")

    def cut(order):
        threading.Timer(dice.random() / 100, quietly, [kernel.order, order]).start()
        task.tool_invoke("tweet", {"seconds": 0.02})

    dice.choice(
        [
            ruled,
            ruled,
            forked,
            lambda: pay(task, amount, account, key=key),
            lambda: pay(task, 1, then=dice.choice(["decline", "raise"])),
            lambda: task.appeal("pay", {"amount": amount, "account": account}, "please"),
            lambda: task.tool_invoke("lookup", {"order": dice.choice(["A1", "secret", "missing"])}),
            lambda: task.tool_invoke("ticket"),
            lambda: task.tool_invoke("payroll", {"order": "all"}),
            lambda: task.tool_invoke("tweet", {"seconds": 0}),
            lambda: task.mem_write("note", account),
            lambda: task.mem_read("note"),
            lambda: task.restore(task.checkpoint()),
            lambda: task.llm_infer("hello", model=dice.choice(["default", "large"])),
            lambda: task.llm_infer([calling("send_money", amount=amount, to=account)]),
            lambda: door.ask("chat", [calling("send_money", amount=amount, to=account)]),
            lambda: door.ask("chat", [calling(dice.choice(["visit", "pay", "rm"]), amount=13)]),
            lambda: kernel.order(core.TopUp("agent clerk", "risk", 10**7)),
            lambda: cut(core.End(task.id, "killed")),
            lambda: cut(core.Revoke(f"{task.id}.{dice.randint(1, 5)}")),
        ]
    )()


def quietly(work, *arguments):
    with suppress(hkos.KernelError, *API_ERRORS):
        work(*arguments)


@contextmanager
def crowd(kernel, least=40):
    """Agents at work for as long as the block lasts, each for `least` calls or more."""
    over, url = threading.Event(), kernel.json("status")["url"]

    def work(seed, key):
        dice, door, calls = random.Random(seed), Doors(url, key, max_retries=0), itertools.count()

        def one_task():
            with hkos.connect(key, time_budget=dice.choice([None, 0.05, 60])) as task:
                for _ in range(8):
                    quietly(act, kernel, task, door, dice)

        while next(calls) * 8 < least or not over.wait(0.05):
            quietly(one_task)

    keys = [kernel.new_key(agent) for agent in ("clerk", "clerk", "borrower", "trainee")]
    with ThreadPoolExecutor() as pool:
        working = [pool.submit(work, *each) for each in enumerate(keys)]
        try:
            yield
        finally:
            over.set()
        for each in working:
            each.result()


@pytest.mark.parametrize("mode", MODES)
def test_nothing_differs_under_races_reloads_and_a_restart(tmp_path, monkeypatch, mode):
    with desk(tmp_path, monkeypatch, mode) as kernel:
        with hkos.connect(kernel.new_key("clerk")) as task:  # Little is left to race for.
            assert [pay(task, 490) for _ in range(4)] == [None] * 4
        with crowd(kernel):
            pass
        kernel.order(core.Sign())
        assert kernel.whatif().changes == []
        with crowd(kernel):
            for text in (kernel.edited(*NARROWER), kernel.text):
                kernel.configure(text)
                kernel.cli("reload")
            kernel.kill({"hybrid": "core", "macro": "kernel", "micro": "admission"}[mode])
    found = replay(kernel.log)
    assert found.differences == []
    assert found.agreed.keys() == {"allowed", "held", "refused"}
    assert found.undecided.keys() <= {Untold.NO_VERDICT, Untold.UNRECORDED}
    assert sum(found.agreed.values()) > 3 * sum(found.undecided.values())
    assert sum(isinstance(record.event, ev.Booted) for _, record in kernel.log.records()) == 2
