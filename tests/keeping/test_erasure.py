import pytest

import hkos
from tests.keeping.rig import CLERK, chat, events, lines, readable, references, refused


def test_a_whole_tree_is_erased_and_all_else_goes_on(boot):
    kernel = boot(CLERK)
    key = kernel.key("clerk")
    with hkos.connect(key=key, goal="other-goal") as other:
        other.tool_invoke("lookup", {"order": "other-order"})
    task = hkos.connect(key=key, goal="secret-goal")
    child = task.fork()
    child.llm_infer([{"role": "user", "content": "secret-prompt"}])
    task.irrev_commit("refund", {"amount": 5, "account": "secret-account"}, key="once")
    task.mem_write("note", "remembered")
    with pytest.raises(hkos.ApprovalPending) as held:
        task.irrev_commit("pay", {"amount": 900, "account": "secret-payee"})

    assert "no task called t-0" in refused(kernel, "audit", "erase", "t-0", "--yes")
    told = refused(kernel, "audit", "erase", child.id)
    for fact in (task.id, held.value.id, "default/clerk/note", "backups", "--yes"):
        assert fact in told
    assert readable(kernel.home, references(kernel.home)).count("secret") >= 4

    assert kernel.json("audit", "erase", child.id, "--yes")["tasks"] == [task.id, child.id]
    left = readable(kernel.home, references(kernel.home))
    assert "secret" not in left
    assert all(text in left for text in ("other-goal", "other-order", "remembered"))
    assert events(kernel.home, "Erased")[0]["tasks"] == [task.id, child.id]
    assert kernel.json("approvals") == kernel.json("ps") == []
    assert kernel.json("audit", "verify", "--payloads")["ok"]
    assert "secret-" not in str(kernel.records())
    files = (path for path in kernel.home.rglob("*") if path.is_file())
    assert [path for path in files if b"secret-" in path.read_bytes()] == []
    assert "already" in kernel.cli("audit", "erase", task.id)

    kernel.cli("audit", "snapshot")
    kernel.crash()
    kernel.up()
    with hkos.connect(key=key) as again:
        assert again.mem_read("note") == "remembered"
        with pytest.raises(hkos.Invalid, match="erased"):
            again.irrev_commit("refund", {"amount": 5, "account": "secret-account"}, key="once")
    assert len(kernel.paid()) == 1


def test_a_conversation_is_erased_with_the_kernel_down(boot):
    kernel = boot(CLERK)
    key, url = kernel.key("clerk"), kernel.json("status")["url"]
    chat(url, key, "secret-guest")
    chat(url, key, "other-guest")
    chat(url, key, "secret-first", chat(url, key, "secret-first"), "secret-second")
    kernel.down()
    inferred = (line["record"] for line in lines(kernel.home))
    tasks = [each["task"] for each in inferred if each["event"]["type"] == "Inferred"]
    for task in (tasks[0], tasks[-1]):
        kernel.cli("audit", "erase", task, "--yes")
    left = readable(kernel.home, references(kernel.home))
    assert "secret" not in left
    assert "other-guest" in left
    kernel.up()
    assert not events(kernel.home, "Booted")[-1].get("unclean")
    assert kernel.json("audit", "verify", "--payloads")["ok"]
