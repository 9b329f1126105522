"""One kernel, in which programs are recorded, and a project that holds them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi import records as ev
from hkos.abi.chat import ToolCall
from hkos.home import Home
from hkos_sandbox.tiers import Tier
from hkos_userland.forensics.reader import reading
from tests.e2e.conftest import SHOP, TOOLS, Shop
from tests.modelserver import Answer, ModelServer
from tests.sandbox.rig import Host

HERE = Path(__file__).parent

CONFIG = """
[agents.clerk]
tools = ["lookup", "nap", "refund", "pay", "ticket", "wire", "desk_search"]
risk_budget = 100000
read = ["./shelf"]
write = ["./outbox"]
hosts = ["127.0.0.1:{port}"]

[agents.bystander]

[agents.keyed]
tools = ["lookup", "refund", "pay", "wire", "desk_search"]
risk_budget = 100000

[tools.wire]
risk = "args.amount"
approve_if = "args.amount == 50"
deny_if = "args.amount > 100"
targets = []

[mcp.desk]
command = ["{python}", "desk.py"]
read = ["./desk.py"]

[tools.desk_search]
effect = "read"

[models.default]
url = "{url}"
model = "sound"

[models.broken]
url = "{url}"
model = "broken"
fallback = "default"
"""
MODEL = '[models.{api}]\nurl = "{url}"\napi = "{api}"\n'


def answer(body):
    """No two replies are alike, so a rerun that asked the model again would show it."""
    last = json.dumps((body.get("messages") or body["input"])[-1])
    if body["model"] == "broken":
        return Answer("down", status=503)
    if "fail" in last:
        return Answer("too long", status=400)
    amounts = re.findall(r"wire (\d+)", last)
    calls = [ToolCall(f"call_{n}", "wire", f'{{"amount": {n}}}') for n in amounts]
    answer.count = getattr(answer, "count", 0) + 1
    text = f"reply number {answer.count}"
    return Answer(text, calls, die_after=2 if "break off" in last else None)


class Site(Shop):
    def start(self, *arguments, env=None):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder / "project",
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def record(self, *program, key=None):
        """Runs it under `hkos run`, or with a key. Returns its task and what it printed."""
        began_ns = time.time_ns()
        if key:
            url = self.json("status")["url"]
            env = dict.fromkeys(("HKOS_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key)
            env |= {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
            done = self.start(*program, env=env | {"HKOS_MCP_URL": f"{url}/mcp"})
        else:
            done = self.start("-m", "hkos", "run", "--as", "clerk", "--", sys.executable, *program)
        assert done.returncode == 0, done.stderr
        return self.tasks_since(began_ns, ev.Inferred | ev.Invoked | ev.TaskEnded)[0], done.stdout

    def tasks_since(self, at_ns, kind):
        """Read in this process, since a command for each would take most of the tests' time."""
        with hkos.connect(key=self.bystander):
            pass  # Its exit puts every hot record so far on disk.
        operator.ask(home := Home(self.home), core.Sign())
        with reading(home) as log:
            return [
                r.task
                for _, r in log.records()
                if r.at_ns > at_ns and isinstance(r.event, kind) and r.agent != "bystander"
            ]

    def rerun(self, task, *program, options=(), env=None):
        command = ("audit", "replay", *options, task, "--", sys.executable, *program)
        return self.start("-m", "hkos", *command, env=env)

    def found(self, task, *program, options=(), env=None):
        done = self.rerun(task, *program, options=("--json", *options), env=env)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == (1 if report["divergence"] else 0), done.stderr
        return report


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    Host(os.geteuid() == 0, Tier.FULL).require()
    folder = tmp_path_factory.mktemp("rerun")
    for name in ("ledger", "project", "shelf", "outbox"):
        (folder / name).mkdir()
    (folder / "shop.py").write_text(SHOP)
    (folder / "shelf" / "book.txt").write_text("a book")
    shutil.copy(HERE.parent / "mcp" / "desk.py", folder)
    for program in HERE.glob("*_agent.py"):
        shutil.copy(program, folder / "project")
    with ModelServer() as model, pytest.MonkeyPatch.context() as patch:
        model.answer, port = answer, model.url.split(":")[2].removesuffix("/v1")
        config = CONFIG.format(url=model.url, port=port, python=sys.executable) + TOOLS
        config += "".join(
            MODEL.format(api=a, url=model.url) for a in ("chat", "responses", "messages")
        )
        with Site(folder, config) as kernel:
            patch.setenv("HKOS_HOME", str(kernel.home))
            with hkos.connect(key=kernel.key("clerk")) as task:
                task.mem_write("note", {"from": "another task"})
            kernel.model, kernel.bystander = model, kernel.key("bystander")
            yield kernel
