"""Whatever reads the log sees one call and one reply, however many rounds made it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hkos_sandbox.tiers import Tier
from tests.gateway_paging.server import Turn
from tests.sandbox.rig import Host

ROADS = (
    "chat-chat-streamed messages-messages-whole responses-responses-streamed chat-messages-whole"
)
SEARCH = "page_in", {"handle": "r1", "search": "pay"}


@pytest.fixture(scope="module")
def printed(kernel, paged, server):
    project = kernel.folder / "project"
    project.mkdir()
    for name in ("program.py", "agents.py"):
        shutil.copy(Path(__file__).with_name(name), project)
    script = [
        Turn(calls=[("read", {"path": "ticket"})]),
        Turn("Let me see.", [SEARCH]),
        Turn(calls=[("read", {"path": "more"}), SEARCH]),
        Turn(calls=[SEARCH]),
        Turn("Paying.", [("pay", {"account": "acct-666"})]),
    ]
    server.play(*script * len(ROADS.split()))
    env = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), paged.key)
    env |= {"OPENAI_BASE_URL": f"{paged.url}/v1", "ANTHROPIC_BASE_URL": paged.url, "ROADS": ROADS}
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=project, env=kernel.env | env, capture_output=True
    )
    assert (done.returncode, server.script, server.rejected) == (0, [], []), done.stderr
    return done.stdout.decode()


def test_a_call_is_traced_to_the_result_that_was_paged_in(kernel, printed):
    holds = kernel.records("Held")
    assert holds
    for hold in holds:
        told = kernel.cli("audit", "why", hold["call"])
        assert "acct-666" in told
        assert "read" in told


def test_every_verdict_is_reached_again(kernel, printed):
    kernel.cli("audit", "checkpoint")
    kernel.cli("audit", "replay")
    assert kernel.json("audit", "verify", "--payloads")["ok"]


def test_the_program_is_rerun_as_it_was(kernel, printed):
    Host(os.geteuid() == 0, Tier.FULL).require()
    (task,) = {record["task"] for record in kernel.records("Inferred")}
    options = "--workspace", kernel.folder / "project", "--env", f"ROADS={ROADS}"
    again = kernel.cli("audit", "replay", *options, task, "--", sys.executable, "program.py")
    assert again.startswith(f"{printed}No divergence")
