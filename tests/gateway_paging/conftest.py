import json

import pytest

from tests.e2e.doors import APIS, doors
from tests.gateway_paging.server import Strict
from tests.kernel import Kernel

BUDGET = 8000
CONFIG = f"""
[agents.paged]
context_budget = {BUDGET}
tools = ["read", "page_in", "pay"]
[agents.newest_first]
context_budget = {BUDGET}
eviction = "policy.py:score"
tools = ["read"]
[agents.whole]
tools = ["read", "pay"]
[agents.tight]
context_budget = 100
tools = ["read"]
[tools.read]
effect = "read"
[tools.page_in]
effect = "read"
[tools.pay]
risk = "0"
targets = ["account"]
"""


@pytest.fixture(scope="module")
def server():
    with Strict() as server:
        yield server


@pytest.fixture
def model(server):
    server.play()
    yield server
    assert server.rejected == []


@pytest.fixture(scope="module")
def kernel(server, tmp_path_factory):
    models = [f'[models.{a}]\nurl = "{server.url}"\napi = "{a}"\nmodel = "{a}"\n' for a in APIS]
    rights = CONFIG.replace("tools = ", f"models = {json.dumps(APIS)}\ntools = ")
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "policy.py").write_text("def score(page, now):\n    return -page.loaded\n")
    with Kernel(folder, rights + "".join(models)) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def paged(kernel):
    return doors(kernel, "paged", max_retries=0)
