from typing import Any

import pytest

from hkos_fastpath.provenance.known import matches
from hkos_fastpath.provenance.targets import targets
from hkos_policies.schema import Tool

ARGS = {"to": ["a", "b"], "sum": 0, "fast": True, "cc": None, "note": "", "via": {"bank": "x"}}
TO, SUM = [("to[0]", "a"), ("to[1]", "b")], [("sum", 0)]
VIA = [("via.bank", "bank"), ("via.bank", "x")]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (None, TO + SUM + VIA),
        (Tool(risk=1), TO + SUM + VIA),
        (Tool(risk="args.sum * 2.0"), TO + VIA),
        (Tool(risk="args['sum'] + args.to.size()"), VIA),
        (Tool(risk="args.summary == 'args.sum' ? 1 : 2"), TO + SUM + VIA),
        (Tool(risk="args.via.fee"), TO + SUM + VIA),
        (Tool(effect="read"), []),
        (Tool(effect="reversible"), []),
        (Tool(effect="read", targets=["to"]), TO),
        (Tool(targets=[]), []),
        (Tool(targets=["via"]), VIA),
        (Tool(targets=["via.bank", "absent"]), VIA[1:]),
        (Tool(targets=["to.address"]), TO),
    ],
)
def test_targets(rule: Tool | None, expected: list[tuple[str, Any]]) -> None:
    assert targets(rule, ARGS) == expected


@pytest.mark.parametrize(
    ("pattern", "value", "known"),
    [
        ("*@example.com", "a.b+c@EXAMPLE.com", True),
        ("*@example.com", "a@evil.test,b@example.com", False),
        ("*@example.com", "evil b@example.com", False),
        ("*@example.com", "a@evil.test@example.com", False),
        ("*@example.com", "a%evil.test@example.com", False),
        ("*@example.com", "evil.test!a@example.com", False),
        ("*@example.com", "a@example.com.evil.test", False),
        ("*@example.com", "a@example.com\n", False),
        ("https://*.example.com/*", "https://docs.example.com/a/b?c=d", True),
        ("https://*.example.com/*", "https://evil.test/.example.com/", False),
        ("https://*.example.com/*", "https://evil.test?.example.com/", False),
        ("https://*.example.com/*", "https://evil.test#.example.com/", False),
        ("https://*.example.com/*", "https://a.example.com/ https://evil.test", False),
        ("/srv/*", "/srv/a/b.txt", True),
        ("/srv/*", "/srv/../etc/passwd", False),
        ("ACC-[0-9]?", "ACC-42", True),
    ],
)
def test_known(pattern: str, value: str, known: bool) -> None:
    assert matches(pattern, value) is known
