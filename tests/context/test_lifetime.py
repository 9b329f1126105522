"""Contexts through crashes and erasure, in each mode."""

import pytest

from hkos import KernelError
from tests.context.conftest import Site
from tests.context.pages import filler, names
from tests.kernel import MODES, eventually
from tests.modelserver import Answer, ModelServer


@pytest.mark.parametrize("mode", MODES)
def test_a_context_survives_a_crash(tmp_path, monkeypatch, mode):
    with ModelServer() as model, Site(tmp_path, model, mode) as site:
        monkeypatch.setenv("HKOS_HOME", str(site.home))
        with site.connect(context_budget=400) as task:
            task.ctx.map("rules", "Be brief.", ring=0)
            for n in range(70):
                task.ctx.map(f"p/{n % 5}", filler(f"w{n}"))
            task.ctx.pin("p/0")
            task.ctx.compact("p/0", 16)
            task.ctx.fault(query="w66")
            child = task.fork()
            child.ctx.evict("p/1", drop=True)
            sent = site.prompt(task), site.prompt(child)
            site.crash()
            site.up()
            late = eventually(lambda: forked(task))
            assert (site.prompt(task), site.prompt(child)) == sent
            assert site.prompt(late) == sent[0] != sent[1]
            assert task.ctx.stats().pinned == ["rules", "p/0"]


def forked(task):
    try:
        return task.fork()
    except KernelError:
        return None


def test_erasing_a_key_reaches_its_pages_their_summaries_and_snapshots(site):
    secret = "Ada has a heart condition. " * 30
    site.model.answer = lambda body: Answer("Her heart is weak.")
    with site.connect() as task:
        task.mem_write("patient", secret)
        task.ctx.map("patient", key="patient")
        task.ctx.map("own", "kept")
        task.ctx.compact("patient", 20, model="small")
        saved = task.ctx.snapshot()
    with site.connect() as bystander:
        bystander.ctx.map("patient", key="patient")
        assert "heart" in site.cli("audit", "log", "--payloads", "--json")
        site.cli("memory", "erase", "default/clerk/patient", "--yes")
        assert bystander.ctx.fault("patient").faults == {"patient": "stale"}
        assert bystander.ctx.stats().pages == 0
    with site.connect() as later:
        later.ctx.restore(saved)
        assert names(later.ctx.fault("*")) == ["own"]
    assert "heart" not in str(site.records())
