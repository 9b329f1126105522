from pathlib import Path

import pytest

from hkos.abi.errors import Refusal
from hkos_policies import loader, packs, policy
from hkos_policies.problems import ConfigError
from hkos_tcb.pricing import price

SERVER = '[mcp.files]\ncommand = ["serve"]\npack = "filesystem"\n'


def parse(text):
    return loader.parse(text, Path())


@pytest.fixture(scope="module")
def rules():
    return policy.build(parse(f"packs = {packs.names()}\n[agents.a]"))


@pytest.mark.parametrize(
    ("tool", "args", "expected"),
    [
        ("write_file", {"path": "./docs/a.md"}, "runs"),
        ("write_file", {"path": "/srv/.git/hooks/x"}, "held"),
        ("move_file", {"source": "a", "destination": "../b"}, "held"),
        ("git_diff", {"target": "main"}, "runs"),
        ("git_diff", {"target": "--output=x"}, "refused"),
        ("git_add", {"files": [".", "a.py"]}, "runs"),
        ("fetch", {"url": "https://example.com/a?b=c"}, "runs"),
        ("fetch", {"url": "http://127.0.0.1/"}, "held"),
        ("fetch", {"url": "http://example.com@localhost/"}, "held"),
        ("fetch", {"url": "http://db.internal"}, "held"),
        ("fetch", {"url": "file:///x"}, "refused"),
        ("Bash", {"command": "git diff --stat main"}, "runs"),
        ("Bash", {"command": "ls; make"}, "held"),
        ("Bash", {"command": "ls\nmake"}, "held"),
        ("Bash", {"command": "cat .env"}, "held"),
        ("Read", {"file_path": "/src/app.py"}, "runs"),
        ("Edit", {"file_path": "/src/.claude/settings.json"}, "held"),
        ("exec_command", {"cmd": "ls"}, "runs"),
        ("exec_command", {"cmd": "ls", "shell": "./mine"}, "held"),
        ("write_stdin", {"session_id": 1}, "runs"),
        ("write_stdin", {"chars": "make\n"}, "held"),
        ("apply_patch", {"input": "*** Update File: src/a.py\n+x = ./y"}, "runs"),
        ("apply_patch", {"input": "*** Add File: src/../../a.py\n+x"}, "held"),
        ("apply_patch", {"path": "/etc/x"}, "held"),
        ("issue_refund", {"amount": 100}, "runs"),
        ("issue_refund", {"amount": 101}, "held"),
        ("issue_refund", {"amount": -1}, "refused"),
    ],
)
def test_what_the_packs_say(rules, tool, args, expected):
    quote = price(tool, rules.tools[tool], args)
    assert ("refused" if isinstance(quote, Refusal) else "held" if quote[1] else "runs") == expected


def test_a_pack_gives_no_right(rules):
    assert rules.agents["a"].grants["call"] == []


def test_the_users_closest_table_wins_key_by_key():
    own = '[tools."files_*"]\ndeny_if = "true"\n[tools.files_edit_file]\neffect = "reversible"'
    tools = parse(SERVER + own).tools
    write, edit = tools["files_write_file"], tools["files_edit_file"]
    assert (write.deny_if, write.risk, write.targets) == ("true", 1, ["path"])
    assert (edit.effect, edit.risk, edit.targets) == ("reversible", None, ["path"])
    assert "write_file" not in tools


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('packs = ["../starter"]', "unknown pack"), ('packs = "git"', "packs: Expected `array`")],
)
def test_a_bad_pack_is_refused(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(text)
