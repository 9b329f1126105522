"""The embedded engine counts exactly, and holds a real model to the tools that it is offered."""

import json

from tests.e2e.doors import doors
from tests.fastpath.inference.engine.conftest import local_extra, model  # noqa: F401
from tests.kernel import Kernel

BUDGET = 700
CONFIG = f"""
[models.default]
model = "%s"
[agents.paged]
context_budget = {BUDGET}
tools = ["read"]
[tools.read]
effect = "read"
"""


def test_a_history_that_is_denser_than_the_estimate_is_made_to_fit(model, tmp_path):  # noqa: F811
    history = [{"role": "user", "content": "Read the files."}]
    for n in range(3):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        history.append({"role": "assistant", "content": "", "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": f"c{n}", "content": "1234567890" * 30})
    history.append({"role": "user", "content": "Say hello."})
    assert len(json.dumps(history)) < 3 * BUDGET
    with Kernel(tmp_path, CONFIG % model) as kernel:
        said = doors(kernel, "paged").ask("chat", history, tools=["read"], max_tokens=8)
        rounds = kernel.records("Inferred")
    assert "page_in" not in [name for name, _ in said.calls]
    assert rounds
    for record in rounds:
        assert record["event"]["prompt_tokens"] <= BUDGET
        assert record["payloads"]["prompt"] == history != record["payloads"]["shown"]
