"""Makes every call of `task.memory`, and prints all that it is told."""

import sys

import hkos

with hkos.connect() as task:
    memory = task.memory
    for call in (
        lambda: memory.put("plan", "one", kind="working", tags=["t"], summary="the plan"),
        lambda: memory.put("plan", "two", if_version=0),
        lambda: memory.append({"met": "Ann"}),
        lambda: memory.get("shared/trusted"),
        lambda: memory.get("nothing"),
        lambda: memory.search(sys.argv[1]),
        lambda: memory.delete("plan"),
        lambda: memory.history("plan"),
        lambda: memory.list(),
        lambda: memory.list(domain="bank"),
        lambda: task.tool_invoke("memory_search", {"query": "Ann"}),
        lambda: task.tool_invoke("memory_put", {"key": "shared/tip", "value": 1, "if_version": 0}),
        lambda: task.tool_invoke("memory_get", {"key": "shared/a", "domain": "bank"}),
        lambda: task.irrev_commit("pay", {"amount": 5, "account": "acct-666"}),
    ):
        try:
            print(call())
        except hkos.KernelError as error:
            print(type(error).__name__, error)
