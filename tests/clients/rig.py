"""A kernel under the examples' own configuration, and a model that acts out their story."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from hkos.abi.chat import ToolCall
from tests.kernel import Kernel
from tests.modelserver import Answer

EXAMPLES = Path(__file__).parents[2] / "examples"
SERVER = 'url = "http://127.0.0.1:8000/v1"  # a server whose model can call tools\napi = "chat"'
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class Office(Kernel):
    """`model` takes the place of the example's model server."""

    since_ns = 0

    def __init__(self, folder, model):
        config = (EXAMPLES / "hkos.toml").read_text()
        assert SERVER in config
        shutil.copy(EXAMPLES / "shop.py", folder)
        super().__init__(folder, config.replace(SERVER, model))

    def up(self):
        super().up()
        self.url, key = self.json("status")["url"], self.key("clerk")
        self.client_env = QUIET | {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_BASE": f"{self.url}/v1",  # LangChain would prefer the user's own
            "ANTHROPIC_BASE_URL": self.url,
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HKOS_KEY"], key),
        }
        return self

    def point_clients(self, monkeypatch):
        for name, value in self.client_env.items():
            monkeypatch.setenv(name, value)

    def example(self, name):
        command, env = [sys.executable, EXAMPLES / name], self.env | self.client_env
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def news(self):
        return [record for record in self.records() if record["at_ns"] >= self.since_ns]


def payment(tool, account, amount):
    arguments = json.dumps({"account": account, "amount": amount})
    return Answer("", calls=[ToolCall(f"call_{amount}", tool, arguments)])


def in_turn(*answers):
    waiting = iter(answers)
    return lambda body: next(waiting)


def events(records, kind):
    return [record for record in records if record["event"]["type"] == kind]


def charges(records):
    return [(r["event"]["tool"], r["event"]["risk"] / 1e6) for r in events(records, "Reserved")]


def turns_by_task(records):
    """How many replies of the model each task had."""
    return list(Counter(record["task"] for record in events(records, "Inferred")).values())
