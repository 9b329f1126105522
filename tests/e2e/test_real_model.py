"""The whole product on the embedded engine and a real, small model."""

import asyncio

import pytest

import hkos
from hkos_fastpath.inference.engine import models
from hkos_userland.agents.planner import plan
from tests.e2e.conftest import SHOP, TOOLS
from tests.kernel import Kernel, need

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def engine():
    need(models.installed(), "the embedded engine is not installed: pip install '.[local]'")
    models.fetch(MODEL)


def test_the_demo_pays_within_budget_refuses_the_rest_and_verifies(tmp_path):
    shown = Kernel(tmp_path, "").cli("demo", "--model", MODEL, "--folder", tmp_path / "demo")
    assert shown.count("-> refunded") == 3
    assert shown.count("-> OverBudget") == shown.count("-> Denied") == 1
    assert "The log verifies" in shown
    paid = (tmp_path / "demo" / "ledger" / "refunds.csv").read_text().split()
    after = Kernel(tmp_path, "", env={"HKOS_HOME": str(tmp_path / "demo" / "state")})
    assert after.budget("host")["spent"] == sum(int(row.split(",")[1]) for row in paid)
    assert after.budget("domain shoes")["spent"] <= 250
    assert after.budget("domain outlet")["spent"] == 480
    assert 'account "acct-666" and amount 480 came from the result of ticket' in shown


async def test_agents_stream_plan_and_stay_within_exact_budgets(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "ledger").mkdir()
    kernel = Kernel(
        tmp_path, f'[models.default]\nmodel = "{MODEL}"\n[agents.a]\ntools = ["lookup"]{TOOLS}'
    )
    monkeypatch.setenv("HKOS_HOME", str(kernel.home))
    with kernel:
        async with hkos.aconnect(kernel.key("a")) as task:
            stream = task.llm_stream("What is the capital of France?", max_tokens=20)
            assert "".join([piece async for piece in stream]) == stream.reply.text
            assert "Paris" in stream.reply.text

            child = await task.fork(token_budget=60)
            assert (await child.llm_infer("Tell me a long story.")).usage.total_tokens == 60
            with pytest.raises(hkos.OverBudget):
                await child.llm_infer("Go on.")

            planned = await plan(task, "Look up order A1042.", max_workers=2, max_tokens=48)
            assert planned.reports
            assert planned.answer

            await asyncio.to_thread(kernel.kill, "engine default")
            assert (await task.llm_infer("Hello", max_tokens=2)).usage.completion_tokens == 2
