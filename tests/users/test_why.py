"""A team's user looks into an incident through the reader, and learns nothing of another team."""

import pytest

from tests.users.rig import SERVICE, TEAMS, connect, scratch_site

SHARING = TEAMS.replace('tools = ["loaned"] }', 'tools = ["loaned"], memory = ["shared/*"] }')


@pytest.fixture(scope="module")
def site():
    """Navy pays, with crimson's tool, an account that crimson stored."""
    with (
        scratch_site() as site,
        site.kernel(SERVICE, SHARING) as site.running,
        pytest.MonkeyPatch.context() as patch,
    ):
        with connect(site.running, site.red.key("crimson_clerk"), patch, goal="ruby") as task:
            task.mem_write("shared/payee", {"account": "acct-9", "note": "ruby"})
            site.writer = task.id
        with connect(site.running, site.blue.key("navy_clerk"), patch, goal="cobalt") as task:
            account = task.mem_read("shared/payee", domain="crimson")["account"]
            task.irrev_commit("loaned", {"amount": 3, "account": account})
            site.payer = task.id
        site.seqs = {record["event"]["type"]: record["seq"] for record in site.running.records()}
        yield site


def answers(user, record):
    asked = [("why", record, "--json"), ("why", record, "--forward", "--json")]
    return "".join(
        user.cli("audit", *each) for each in [*asked, ("export", record, "--format=html")]
    )


def test_the_trail_ends_at_another_domains_write(site):
    whole, own = (answers(user, site.seqs["Reserved"]) for user in (site.operator, site.blue))
    assert "cobalt" in own
    assert '"gone":"absent"' in own
    for secret in ("ruby", "crimson_clerk", site.writer):
        assert (secret in whole, secret in own) == (True, False)
    assert "has no record" in site.blue.refused("audit", "why", site.seqs["Wrote"])


def test_neither_a_writer_nor_a_lender_sees_who_came_after(site):
    seen = answers(site.red, site.seqs["Wrote"])
    seen += site.red.cli("audit", "why", site.seqs["Reserved"], "--json")
    assert "ruby" in seen
    assert "loaned" in seen
    for secret in ("cobalt", "navy_clerk", site.payer):
        assert secret not in seen
