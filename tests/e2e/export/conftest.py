"""One log for all these tests: an incident, among bystanders who hold every kind of secret."""

import shutil
from copy import copy

import pytest

import hkos
from hkos import operator
from hkos.abi import core
from hkos.home import Home
from hkos_tcb import snapshots
from tests.e2e.conftest import SHOP, TOOLS
from tests.kernel import Kernel
from tests.modelserver import ModelServer

CONFIG = """
[domains.support]
[domains.rivals]

[agents.triage]
domain = "support"
tools = ["ticket"]

[agents.payer]
domain = "support"
tools = ["refund", "pay", "lookup", "wire"]
risk_budget = 100
env = { TOKEN = "planted-in-an-agents-env" }

[agents.rival]
domain = "rivals"
tools = ["refund"]

[tools.wire]
command = ["python3", "-c", "import os; print(os.environ['WIRE_TOKEN'])"]
secrets = ["WIRE_TOKEN"]
effect = "read"

[models.default]
key_env = "PROVIDER_KEY"
"""
ENV = {"PROVIDER_KEY": "planted-provider-key", "WIRE_TOKEN": "planted-tool-secret"}
HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="alert(1)">\x1b[2J\u202eevil\x9b'
LARGE = {"amount": 600, "account": "house-1"}


def play(kernel):
    kernel.keys = keys = {agent: kernel.key(agent) for agent in ("triage", "payer", "rival")}
    kernel.cli("budget", "grant", "payer", "2000", "--note", "planted-in-a-grant")
    with hkos.connect(keys["triage"]) as task:
        task.mem_write("shared/order", "planted-in-an-earlier-version")
    with hkos.connect(keys["payer"], goal="planted-in-an-earlier-goal") as task:
        kernel.earlier = task.id
        task.irrev_commit("refund", {"amount": 3}, key="A1")
        with pytest.raises(hkos.ApprovalPending) as held:
            task.irrev_commit("pay", LARGE)
        task.mem_write("draft", "first draft")
        point = task.checkpoint({"step": 1})
        task.mem_write("draft", "planted-in-an-undone-write")
    kernel.cli("approve", held.value.id, "--note", "checked by phone")
    with hkos.connect(keys["triage"]) as task:
        kernel.writer = task.id
        task.mem_write("shared/order", task.tool_invoke("ticket", {}))

    with hkos.connect(keys["payer"], goal=HOSTILE) as task:
        kernel.task = task.id
        text = task.mem_read("shared/order")["text"]
        task.checkpoint()
        kernel.cli("audit", "checkpoint")
        kernel.snapshot = snapshots.take(Home(kernel.home))
        with hkos.connect(keys["rival"], goal="planted-in-a-rivals-goal") as rival:
            rival.llm_infer("planted-in-a-rivals-prompt")
            rival.mem_write("note", "planted-in-a-rivals-memory")
            rival.irrev_commit("refund", {"amount": 1, "account": "planted-in-a-rivals-call"})
        (kernel.folder / "kept.json").write_text(kernel.cli("audit", "checkpoint"))
        shutil.copy(kernel.home / "witness/public.key", kernel.folder / "kept.key")
        kernel.first_signer = (kernel.home / "keys/signing.key").read_bytes()
        operator.ask(Home(kernel.home), core.Rotate())

        system = {"role": "system", "content": "Be brief. " * 210}
        task.llm_infer([system, {"role": "user", "content": f"{text} {HOSTILE}"}])
        task.tool_invoke("wire", {})
        task.irrev_commit("refund", {"amount": 3}, key="A1")
        task.irrev_commit("pay", LARGE)
        task.restore(point)
        assert task.mem_read("draft") == "first draft"
        with pytest.raises(hkos.Denied):
            task.tool_invoke("<b>\u202e", {})
        with task.fork() as child:
            kernel.child = child.id
            child.irrev_commit("refund", {"amount": 99, "account": "acct-666"})
    with hkos.connect(keys["triage"]) as task:
        task.mem_write("shared/order", "planted-in-a-later-version")
    idle = hkos.connect(keys["payer"], goal="planted-in-an-idle-goal")
    kernel.cli("key", "revoke", "-".join(keys["payer"].split("-")[1:3]))
    idle.close()


@pytest.fixture(scope="session")
def incident(tmp_path_factory):
    """A kernel that has stopped. Its `refund` is the wrong one, and `bundle` is of its task."""
    folder = tmp_path_factory.mktemp("incident")
    (folder / "shop.py").write_text(SHOP)
    (folder / "ledger").mkdir()
    with ModelServer() as model, pytest.MonkeyPatch.context() as patch:
        kernel = Kernel(folder, f'{TOOLS}{CONFIG}url = "{model.url}"\n', env=ENV)
        patch.setenv("HKOS_HOME", str(kernel.home))
        with kernel:
            play(kernel)
    kernel.log = kernel.json("audit", "log", "--payloads")
    kernel.refund = [each["seq"] for each in kernel.log if each["event"]["type"] == "Reserved"][-1]
    kernel.bundle = folder / "task.bundle"
    kernel.cli("audit", "export", kernel.task, "--out", kernel.bundle)
    return kernel


@pytest.fixture
def elsewhere(tmp_path):
    """Another machine, with no state folder."""
    return Kernel(tmp_path, "")


@pytest.fixture
def twin(incident, tmp_path):
    """A copy of the state folder, for a test that harms it."""
    twin = copy(incident)
    twin.folder, twin.home = tmp_path, tmp_path / "twin"
    twin.env = incident.env | {"HKOS_HOME": str(twin.home)}
    shutil.copytree(incident.home, twin.home, ignore=shutil.ignore_patterns("run"))
    return twin
