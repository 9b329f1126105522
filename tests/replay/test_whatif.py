"""Another policy, tried on one day's log."""

import pytest

from tests.kernel import Kernel

CLERKS_BUDGET = '"2000/hour"'


def brief(change):
    """The amount or else the target, the new verdict, the rule behind the change, and its risk."""
    now = change.otherwise
    rules = (change.recorded if now.verdict == "allowed" else now).rules
    return (change.args or {}).get("amount", change.target), now.verdict, *rules, change.risk


def test_the_policy_that_was_in_force_changes_nothing(day):
    found = day.whatif()
    assert (found.changes, found.repriced, found.undecided) == ([], 0, {})
    assert found.judged > 30


CASES = {
    "a lower threshold holds, and a repeat or a declined payment stops no risk": (
        ("args.amount > 500", "args.amount > 99"),
        [
            (100, "held", "approve_if", 100),
            (100, "held", "approve_if", 0),
            (150, "held", "approve_if", 0),
            (400, "held", "approve_if", 400),
            (450, "held", "approve_if", 450),
            (490, "held", "approve_if", 0),
            (490, "held", "approve_if", 0),
        ],
    ),
    "what was approved in any case is no new risk, and what was denied is": (
        ("args.amount > 500", "false", CLERKS_BUDGET, "2400"),
        [
            (600, "allowed", "approve_if", 0),
            (700, "allowed", "approve_if", 700),
        ],
    ),
    "what it stops leaves room in the budget for a later call": (
        ("args.amount == 13", "args.amount == 400"),
        [
            (13, "allowed", "deny_if", 13),
            (400, "refused", "deny_if", 400),
            (490, "allowed", "risk_budget", 490),
        ],
    ),
    "what it lets through, once for all retries, takes room from later calls": (
        (CLERKS_BUDGET, "2100"),
        [
            (490, "allowed", "risk_budget", 490),
            (41, "refused", "risk_budget", 41),
            (42, "refused", "risk_budget", 42),
        ],
    ),
    "rights, both ways": (
        (
            '"tweet", "inbox"',
            '"nap", "inbox"',
            "[tools.visit]",
            '[tools.nap]\neffect = "read"\n[tools.visit]',
        ),
        [("nap", "allowed", "tools", 0), ("tweet", "refused", "tools", 0)],
    ),
    "models, both ways": (
        ('models = ["default"]', "", CLERKS_BUDGET, f'{CLERKS_BUDGET}\nmodels = ["default"]'),
        [("large", "refused", "models", 0), ("large", "allowed", "models", 0)],
    ),
    "a larger budget of tokens": (
        ("token_budget = 100000", "token_budget = 2000000"),
        [("default", "allowed", "token_budget", 0)],
    ),
    "observe mode": (("observe = true", ""), [(800, "held", "approve_if", 800)]),
    "a loan": (
        (
            'tools = ["pay", "lookup"] }',
            'tools = ["lookup"] }, { to = "support", tools = ["pay"] }',
            'tools = ["pay", "lookup"]\n',
            'tools = ["*"]\n',
        ),
        [(30, "refused", "shares", 30)],
    ),
    "an effect's class": (
        ('[tools.visit]\neffect = "read"', "[tools.visit]\ntargets = []"),
        [("visit", "held", "unpriced", 0)],
    ),
    "known": (
        ('known = ["house-*"]', 'known = ["acct-*"]'),
        [(22, "allowed", "provenance", 22), (23, "held", "provenance", 23)],
    ),
    "a field that is no longer trusted": (
        ('trusted = ["account"]', ""),
        [(21, "held", "provenance", 21)],
    ),
    "trust, through another task's memory": (
        ('"shop:ticket"', '"shop:ticket"\ntrusted = ["*"]'),
        [(22, "allowed", "provenance", 22)],
    ),
    "trust in a conversation, and at /mcp": (
        ('trusted = ["sender"]', ""),
        [(41, "held", "provenance", 41), (42, "held", "provenance", 42)],
    ),
    "targets, for a call that was recorded before its prompt": (
        ("[tools.visit]", '[tools.visit]\ntargets = ["url"]'),
        [("visit", "held", "provenance", 0)],
    ),
    "no longer confidential": (
        ("confidential = true", ""),
        [("tweet", "allowed", "confidential", 0)],
    ),
    "confidential and public": (
        (
            "[tools.inbox]",
            "[tools.inbox]\nconfidential = true",
            "[tools.visit]",
            "[tools.visit]\npublic = true",
        ),
        [("visit", "refused", "confidential", 0)],
    ),
}


@pytest.mark.parametrize(("edits", "expected"), CASES.values(), ids=CASES)
def test_it_changes_just_these_verdicts(day, edits, expected):
    found = day.whatif(*edits)
    assert list(map(brief, found.changes)) == expected
    assert found.risk_let_through == sum(each[-1] for each in expected if each[1] == "allowed")
    assert found.risk_stopped == sum(each[-1] for each in expected if each[1] != "allowed")


def test_a_higher_price_counts_where_it_changes_no_verdict_and_where_it_does(day):
    found = day.whatif(
        '[tools.send_money]\nrisk = "args.amount"', "[tools.send_money]\nrisk = 'args.amount * 9.5'"
    )
    assert (found.repriced, list(map(brief, found.changes))) == (
        1,
        [(42, "refused", "risk_budget", 42)],
    )


@pytest.mark.parametrize("budget", ["token_budget", "context_budget"])
def test_a_smaller_budget_of_tokens_refuses_calls_to_a_model(day, budget):
    found = day.whatif(CLERKS_BUDGET, f"{CLERKS_BUDGET}\n{budget} = 5")
    assert ("large", "refused", budget, 0) in map(brief, found.changes)
    assert {change.action for change in found.changes} == {"infer"}


def test_an_agent_that_the_policy_lacks_does_nothing(day):
    found = day.whatif("[agents.trainee]", "[agents.intern]")
    assert [(c.action, c.otherwise.rules) for c in found.changes] == [
        ("start", ["agents"]),
        ("call", ["agents"]),
    ]


def test_a_bundle_is_enough_where_nothing_that_the_file_names_exists(day, tmp_path):
    day.cli("audit", "export", day.tasks.payer, "--format", "bundle", "--out", tmp_path / "b")
    strange = 'users = ["nobody-here"]\nrun_as = "nobody-here"\nshares ='
    secret = 'secrets = ["NOT_SET_HERE"]'
    elsewhere = Kernel(tmp_path, day.edited('known = ["house-*"]', secret, "shares =", strange))
    said = elsewhere.cli("audit", "whatif", "--bundle", "b", "--config", "hkos.toml")
    assert "Risk that it would have stopped: 23 (23 of it held for approval)." in said
    assert 'NOT TRUSTED: "account" = "house-1", from nowhere' in said
    assert "later behaviour is not simulated" in said
    assert elsewhere.json("audit", "replay", "--bundle", "b")["divergences"] == 0
    assert not elsewhere.home.exists()


def test_a_mistyped_filter_is_not_taken_for_no_change(day):
    done = day.run("audit", "whatif", "--task", "t-0")
    assert (done.returncode, done.stdout) == (1, "")
    assert "no record meets" in done.stderr


def test_filters_choose_what_is_shown_and_the_rule_is_quoted(day, tmp_path):
    (other := tmp_path / "other.toml").write_text(day.edited("== 13", "< 25"))
    found = day.json("audit", "whatif", "--config", other, "--task", day.tasks.payer)
    assert [change["args"]["amount"] for change in found["changes"]] == [21, 22, 23]
    assert found["changes"][0]["rule"] == ["[tools.pay] deny_if = 'args.amount < 25'"]
    other.write_text("[tools.pay]\ndeny = true")
    assert day.run("audit", "whatif", "--config", other).returncode == 2
