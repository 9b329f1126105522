"""A user of a shared host filters, follows and looks back, and learns nothing of another team."""

import json
import signal

import pytest

from tests.users.rig import SERVICE, connect, scratch_site


@pytest.fixture(scope="module")
def site():
    with (
        scratch_site() as site,
        site.kernel(SERVICE) as site.running,
        pytest.MonkeyPatch.context() as patch,
    ):
        for user, team in ((site.red, "crimson"), (site.blue, "navy")):
            with connect(site.running, user.key(f"{team}_clerk"), patch) as task:
                task.mem_write("note", f"{team} secret")
                task.irrev_commit("loaned", {"amount": 3})
        yield site


def test_a_filter_tells_a_lender_nothing_of_the_caller(site):
    lent = site.red.json("audit", "log", "--tool", "loaned", "--domain", "navy")
    assert [record.get("agent") for record in lent] == [None]
    assert site.red.json("audit", "log", "--agent", "navy_clerk") == []
    rest = site.red.json("audit", "log", "--domain", "navy", "--first", lent[0]["seq"] + 1)
    assert [record["event"]["type"] for record in rest] == ["Settled"]


def test_the_past_is_the_askers_own(site):
    (own,) = site.blue.json("audit", "log", "--tool", "loaned")
    then = site.blue.cli("audit", "state", "--at", own["seq"], "--json")
    assert [each["value"] for each in json.loads(then)["memory"]] == ["navy secret"]
    assert "crimson" not in then
    assert "navy" not in site.red.cli("audit", "state", "--at", own["seq"])
    assert len(site.operator.json("audit", "state")["memory"]) == 2


def test_memory_is_searched_and_exported_within_the_askers_domains(site):
    (found,) = site.blue.json("memory", "search", "secret")["pages"]
    assert found["value"] == "navy secret"
    site.blue.cli("memory", "export", "--history", "--out", "all.jsonl")
    assert json.loads((site.blue.work / "all.jsonl").read_text()) == found
    assert site.blue.json("memory", "export", "--prefix", "crimson/") == []
    for order in (["erase", "--yes"], ["trust"]):
        assert "only root" in site.blue.refused("memory", *order, found["key"])


def test_following_goes_on_across_a_restart(site):
    with site.blue.start("-m", "hkos", "audit", "log", "--follow", "--json") as follower:
        try:
            seen = [json.loads(follower.stdout.readline())]
            site.running.down()
            assert "waiting" in follower.stderr.readline()
            site.running.up()
            site.red.key("crimson_trainee")
            site.blue.key("navy_trainee")
            while seen[-1]["event"].get("agent") != "navy_trainee":
                seen.append(json.loads(follower.stdout.readline()))
        finally:
            follower.send_signal(signal.SIGINT)
    assert seen == site.blue.json("audit", "log")
