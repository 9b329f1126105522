"""A real tokenizer, on text that it counts at three times the estimate."""

import pytest

import hkos
from hkos_fastpath.inference.engine import models
from tests.e2e.test_real_model import MODEL
from tests.kernel import Kernel, need

DIGITS = "1 2 3 4 5 6 7 8 9 0 "


@pytest.mark.timeout(900)
def test_prompts_and_summaries_keep_to_the_exact_budget(tmp_path, monkeypatch):
    need(models.installed(), "the embedded engine is not installed: pip install '.[local]'")
    models.fetch(MODEL)
    with Kernel(tmp_path, f'[agents.a]\n[models.default]\nmodel = "{MODEL}"\n') as kernel:
        monkeypatch.setenv("HKOS_HOME", str(kernel.home))
        with hkos.connect(kernel.key("a"), context_budget=300) as task:
            task.ctx.map("rules", "Answer briefly.", ring=0)
            for n in range(8):
                task.ctx.map(f"n/{n}", DIGITS * 5)
            assert 100 < task.llm_infer("Hi", context=True, max_tokens=1).usage.prompt_tokens <= 300
            whole = task.ctx.map("many", " ".join(map(str, range(999))), load=False)
            assert task.ctx.compact("many", 16, model="default").tokens < whole.tokens / 10
