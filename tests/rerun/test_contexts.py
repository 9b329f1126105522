"""A program that uses its context is rerun from the log alone."""

from tests.rerun.test_rerun import assert_same, traces

AGENT = "context_agent.py"


def test_every_call_on_a_context_is_answered_as_it_was(site):
    task, printed = site.record(AGENT, "Be brief.")
    assert "another task" in printed
    before = traces(site)
    assert_same(site.rerun(task, AGENT, "Be brief."), printed)
    assert traces(site) == before

    found = site.found(task, AGENT, "Be kind.")["divergence"]
    assert (found["kind"], found["step"]) == ("differs", 1)
