import pytest

from hkos.abi.errors import Refusal
from hkos.abi.policy import SCALE, ToolRule
from hkos_policies.problems import ConfigError
from hkos_policies.rules import prepare
from hkos_tcb.pricing import price


@pytest.mark.parametrize("five", [5, 5.0])
@pytest.mark.parametrize(
    ("rule", "risk"),
    [
        (2, 2),
        ("args.n", 5),
        ("args.n * 0.3", 1.5),
        ("args.n / 2 + 1", 3.5),
        ("args.items[1] * 2 // twice", 10),
        ("size(args.items) * args.n", 10),
        ("args.items.size() * 1.5", 3),
        ("args.n in [5, 6] ? 1e1 : 0", 10),
        ("args.items.exists(item, item > 4) ? 7 : 0", 7),
        ("args.name.endsWith('5 % 2') || has(args.gift) ? 1 : 2", 1),
        ('args.name == """a5 % 2""" ? 3 : 0', 3),
        ("args.n * 1e-9", 1 / SCALE),
    ],
)
def test_a_rule_means_what_an_operator_expects(rule, risk, five):
    args = {"n": five, "items": [1, five], "name": "a5 % 2"}
    assert price("pay", ToolRule(True, prepare(rule)), args) == (round(risk * SCALE), [])


@pytest.mark.parametrize(
    ("risk", "deny_if", "args"),
    [
        ("args.n", None, {"n": "5"}),
        ("args.n", None, {"n": True}),
        ("args.n", None, {"n": -0.001}),
        ("args.n", None, {"n": 10**40}),
        ("args.n", None, {"n": 10**400}),
        ("args.n", None, {}),
        ("1 / args.n", None, {"n": 0}),
        ("args.n / args.n", None, {"n": 0}),
        ("1", "args.n > 5", {"n": "6"}),
        ("1", "args.n", {"n": 0}),
        ("1", "!args.to.endsWith('.org')", {"to": "a.org\0.evil"}),
        ("1", "args.id != 9007199254740993", {"id": 9007199254740992}),
    ],
)
def test_anything_unexpected_is_refused(risk, deny_if, args):
    rule = ToolRule(True, risk and prepare(risk), deny_if and prepare(deny_if))
    assert isinstance(price("pay", rule, args), Refusal)


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ("arg.amount", "the nearest is 'args'"),
        ("args.to.endswith('x')", "the nearest is 'endsWith'"),
        ("args.amount >", "not a CEL expression"),
        ("args.amount % 2", "no %"),
        ("(" * 10_000 + "1" + ")" * 10_000, "nested"),
        ("-" * 10_000 + "1", "tokens"),
        ("args.items[size(args.items) - 1]", "cannot be computed"),
        ("size(args.items.filter(n, n > 1))", "unknown function 'filter'"),
        (-1, "not a price"),
        (float("nan"), "not a price"),
    ],
    ids=range(10),
)
def test_a_faulty_rule_does_not_load(rule, says):
    with pytest.raises(ConfigError, match=says):
        prepare(rule)
