"""What operators and forensics make of memory's records."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hkos.home import Home
from hkos.reader.queries.memory import InMemory
from hkos_sandbox.tiers import Tier
from hkos_userland.forensics.reader import reading
from hkos_userland.forensics.view import View
from hkos_userland.forensics.viewer import Viewer
from tests.keeping.rig import refused
from tests.sandbox.rig import Host

PROGRAM = [sys.executable, "recalling_agent.py"]


@pytest.fixture(scope="module")
def past(office):
    """A program's task and what it printed. The kernel is down afterwards."""
    with office.task("weak") as weak:
        text = weak.tool_invoke("ticket")["text"]
        weak.memory.put("shared/tip", "see\x1b[2J above", summary=text, tags=["tips"])
        trusted = weak.memory.put("shared/trusted", "fine")
        weak.memory.put("brief", "mayfly", ttl=0.001)
        weak.memory.put("doomed", "unwanted")
    with office.task("teller") as teller:
        teller.memory.put("shared/vault", "urgent gold")
    office.cli("memory", "trust", "shop/shared/trusted", "--version", trusted.version)
    office.cli("memory", "erase", "shop/weak/doomed", "--yes")
    (project := office.folder / "project").mkdir()
    shutil.copy(Path(__file__).with_name(PROGRAM[1]), project)
    env = office.env | {"HKOS_KEY": office.key("strong")}
    printed = subprocess.check_output([*PROGRAM, "urgent"], cwd=project, env=env, text=True)
    (held,) = office.records("Held")
    office.down()
    yield held, printed
    office.up()


def test_search_and_export_work_with_the_kernel_down(office, past):
    table = office.cli("memory", "search", "urgent", "--tag", "tips")
    assert "shop/shared/tip" in table
    assert "see\\x1b[2J above" in table
    found = office.json("memory", "search", "urgent mayfly")
    assert sorted(page["key"] for page in found["pages"]) == [
        "bank/shared/vault",
        "shop/shared/tip",
    ]
    assert office.json("memory", "search", "gold", "--prefix", "nobody/")["pages"] == []

    lines = office.cli("memory", "export").splitlines()
    assert [*map(json.loads, lines)] == office.json("memory", "export")
    assert len(lines) == len(office.json("audit", "state")["memory"]) == 4
    office.cli("memory", "export", "--history", "--prefix", "shop/strong/p", "--out", "out.jsonl")
    versions = [*map(json.loads, (out := office.folder / "out.jsonl").read_text().splitlines())]
    assert [(each["deleted"], each["value"]) for each in versions] == [(True, None), (False, "one")]
    assert out.stat().st_mode & 0o077 == 0
    assert "exists already" in refused(office, "memory", "export", "--out", "out.jsonl")


def test_a_domains_user_sees_only_that_domain(office, past):
    with reading(Home(office.home)) as log:
        bank, shop = (View(log, Viewer(False, [domain])) for domain in ("bank", "shop"))
        assert [each.key for each in InMemory(history=True).rows(bank)] == ["bank/shared/vault"]
        assert [*InMemory("shop/").rows(bank)] == []
        kinds = [{type(r.event).__name__ for _, r in view.records()} for view in (bank, shop)]
    assert [each & {"Cleared", "Erased"} for each in kinds] == [set(), {"Cleared", "Erased"}]


def test_the_timeline_has_words_for_each_record(office, past):
    log = office.cli("audit", "log")
    for words in (": deleted", "for 86400 s", "labels off", "scanned", "every version of shop/"):
        assert words in log


def test_why_and_replay_follow_a_summary_in_the_log_and_in_a_bundle(office, past):
    held, _ = past
    office.cli("audit", "export", held["seq"], "--out", "case.bundle")
    for source in ([], ["--bundle", "case.bundle"]):
        graph = office.json("audit", "why", held["seq"], *source)
        steps = {(step["kind"], step["name"]) for step in graph["steps"]}
        assert {("write", "shop/shared/tip"), ("result", "ticket")} <= steps
        assert not any(name.endswith("*") for _, name in steps)
        office.cli("audit", "replay", *source)

    config = (office.folder / "hkos.toml").read_text()
    (office.folder / "other.toml").write_text(config + '\n[tools.spare]\neffect = "read"\n')
    believing = config.replace('"shop:ticket"', '"shop:ticket"\ntrusted = ["text"]')
    (office.folder / "believing.toml").write_text(believing)
    told = [office.cli("audit", "whatif", "--config", f) for f in ("other.toml", "believing.toml")]
    assert ["acct-666" in each for each in told] == [False, True]
    assert "memory_" not in told[0]


def test_a_policy_is_explained_and_drafted_with_the_memory_tools_as_built_in(office, past):
    assert office.json("policy", "explain", "strong", "memory_put")["verdict"] == "allowed"
    draft = tomllib.loads(office.cli("policy", "learn"))
    assert "memory_search" in draft["agents"]["strong"]["tools"]
    assert "memory_search" not in draft["tools"]


def test_a_program_is_rerun_against_its_recorded_memory(office, past):
    Host(os.geteuid() == 0, Tier.FULL).require()
    held, printed = past
    assert all(word in printed for word in ("Conflict", "Denied", "ApprovalPending"))

    def rerun(query, *source):
        command = [sys.executable, "-m", "hkos", "audit", "replay", *source, held["task"], "--"]
        where = {"cwd": office.folder / "project", "env": office.env}
        return subprocess.run([*command, *PROGRAM, query], capture_output=True, text=True, **where)

    office.cli("audit", "export", held["task"], "--out", bundle := office.folder / "task.bundle")
    for done in (rerun("urgent"), rerun("urgent", "--bundle", bundle)):
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.startswith(printed + "No divergence")
    changed = rerun("other")
    assert changed.returncode == 1
    assert "asked.query" in changed.stdout
