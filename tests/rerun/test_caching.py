import pytest

from tests.rerun.test_rerun import assert_same

AGENT = "caching_agent.py"


@pytest.mark.parametrize(("recorded_s", "rerun_s"), [("0", "0.05"), ("0.05", "0")])
def test_a_rerun_gives_each_read_what_it_got_whether_or_not_it_was_cached(
    site, recorded_s, rerun_s
):
    task, printed = site.record(AGENT, recorded_s)
    assert "[1, 1, 1, 1, 1]" in printed
    assert_same(site.rerun(task, AGENT, rerun_s), printed)
