"""What an operator does about holds, effects in doubt and budgets."""

import pytest

import hkos

CONFIG = """
[domains.pay]
risk_budget = "1000/day"

[agents.pay]
domain = "pay"
tools = ["peek", "send", "wire"]
risk_budget = 100

[agents.watched]
domain = "pay"
tools = ["wire"]
observe = true

[tools.wire]
python = "shop:refund"
write = ["./ledger"]
risk = "args.amount"
approve_if = "args.amount > 50"
targets = []

[tools.send]
python = "shop:refund"
risk = "args.amount"

[tools.peek]
python = "shop:lookup"
effect = "read"
"""


def held(task, **args):
    with pytest.raises(hkos.ApprovalPending) as pending:
        task.irrev_commit("wire", args)
    return pending.value.id


def test_the_approver_sees_whole_inert_arguments_and_rules_on_them(boot):
    kernel = boot(CONFIG)
    account = "x" * 3000 + "\x1b[2J\u202e\x9b\ufe01\n  reason  all is well"
    with hkos.connect(key=kernel.key("pay")) as task:
        first, second = held(task, amount=60, account=account), held(task, amount=70)
        shown = kernel.json("approvals")[0]
        assert (shown["id"], shown["args"]) == (first, {"amount": 60, "account": account})
        assert (shown["price"], shown["left"], shown["level"]) == (60, 100, "agent pay")
        assert "approve_if" in shown["reason"]
        text = kernel.cli("approvals", first)
        assert "x" * 3000 + r"\u001b[2J\u202e\u009b\ufe01\n  reason" in text
        assert text.isascii()

        kernel.cli("approve", first, "--note", "by phone \x1b[1m")
        kernel.cli("deny", second)
        assert task.irrev_commit("wire", {"amount": 60, "account": account}) == {"paid": 60}
        assert "was denied" in kernel.run("approve", second, "--grant").stderr
        assert kernel.json("approvals") == []
    log = kernel.cli("audit", "log")
    assert rf"{first} approved: by phone \x1b[1m" in log
    assert f"approved as {first}" in log
    assert f"{second} denied" in log
    assert "Granted" not in log


def test_the_approver_sees_where_a_target_came_from_and_any_appeal(boot):
    kernel = boot(CONFIG)
    with hkos.connect(key=kernel.key("pay")) as task:
        account = task.tool_invoke("peek", {"order": "A\x1b[2J"})["account"]
        with pytest.raises(hkos.ApprovalPending) as pending:
            task.irrev_commit("send", {"amount": 1, "account": account})
        task.appeal("wire", {"amount": 500}, "Trust me.\u202e")
    origin = 'NOT TRUSTED: "account" = "acct-7", from tool "peek'
    assert origin in kernel.cli("policy", "explain", pending.value.id)
    text = kernel.cli("approvals")
    assert origin in text
    assert r'"Trust me.\u202e"' in text
    assert text.replace("\n", "").isprintable()


def test_an_approval_never_overrides_a_budget(boot):
    kernel = boot(CONFIG)
    with hkos.connect(key=kernel.key("pay")) as task:
        id = held(task, amount=80)
        task.irrev_commit("wire", {"amount": 50})
        assert "DOES NOT FIT" in kernel.cli("approvals")
        assert "agent pay lacks 30" in kernel.run("approve", id).stderr
        with pytest.raises(hkos.OverBudget):
            task.irrev_commit("wire", {"amount": 80})
        kernel.cli("approve", id, "--grant")
        task.irrev_commit("wire", {"amount": 80})
    risks = {b["level"]: (b["granted"], b["left"]) for b in kernel.json("budget")[:3]}
    assert risks == {"host": (0, None), "domain pay": (0, 870), "agent pay": (30, 0)}


def test_a_grant_names_its_level_as_a_user_would(boot):
    kernel = boot(CONFIG)
    for arguments, complaint in [
        (["pay", 5], "domain:pay or agent:pay"),
        (["wached", 5], "the nearest is 'agent watched'"),
        (["host", 5], "no limit on risk"),
        (["agent:pay", 5, "--tokens"], "no limit on tokens"),
        (["agent:pay", "5/day"], "no grant"),
    ]:
        done = kernel.run("budget", "grant", *arguments)
        assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr
    with hkos.connect(key=kernel.key("pay"), risk_budget=1) as task:
        kernel.cli("budget", "grant", task.id, 2.5, "--note", "one more")
        task.irrev_commit("wire", {"amount": 3.5})
    assert f"2.5 risk to task {task.id}: one more" in kernel.cli("audit", "log")


def test_effects_in_doubt_are_listed_and_resolved(boot):
    kernel = boot(CONFIG)
    with hkos.connect(key=kernel.key("pay")) as task:
        for amount in (10, 20):
            with pytest.raises(hkos.InDoubt):
                task.irrev_commit("wire", {"amount": amount, "then": "raise"}, key=str(amount))
        first, second = kernel.json("effects")
        assert first["args"] == {"amount": 10, "then": "raise"}
        assert "lost the receipt" in kernel.cli("effects")
        assert kernel.run("resolve", first["id"], "--applied", "--result", "{").returncode == 2
        kernel.cli("resolve", first["id"], "--applied", "--result", '{"paid": 10}')
        kernel.cli("resolve", second["id"], "--not-applied")
        assert task.irrev_commit("wire", first["args"], key="10") == {"paid": 10}
        assert kernel.json("effects") == []
        assert kernel.json("ps")[0]["risk"] == 10


def test_observe_mode_is_marked_wherever_it_shows(boot):
    kernel = boot(CONFIG)
    with hkos.connect(key=kernel.key("watched")) as task:
        task.irrev_commit("wire", {"amount": 60})
        assert "OBSERVE MODE for watched" in kernel.cli("ps")
    assert "OBSERVE MODE for watched" in kernel.cli("status")
    assert "OBSERVE MODE" in kernel.run("policy", "check").stderr
    assert "OBSERVE MODE let through (approve_if) wire" in kernel.cli("audit", "log")
