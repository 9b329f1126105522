"""Real clients share keys, while some are killed and some stopped."""

import itertools
import json
import math
import random
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.coherence.histories import FIRST, Step, violation
from tests.kernel import eventually

CLIENT = Path(__file__).with_name("client.py")


class Crowd(ExitStack):
    def __init__(self, site, folder, prefix):
        super().__init__()
        self.folder, self.prefix, self.logs = folder, prefix, {}
        self.env = site.env | {"HKOS_KEY": site.key("reader")}

    def start(self, style, *flags):
        log = self.folder / f"{len(self.logs)}.log"
        command = [sys.executable, CLIENT, style, self.prefix, log, *flags]
        client = self.enter_context(subprocess.Popen(command, env=self.env, cwd=self.folder))
        self.callback(client.kill)
        self.logs[client] = log
        return client

    def let_work(self, *clients):
        """Until each has made a hundred more calls."""
        goals = {client: len(self._lines(client)) + 100 for client in clients}
        eventually(lambda: all(len(self._lines(c)) >= goal for c, goal in goals.items()))

    def violations(self):
        histories = defaultdict(dict)
        for line in itertools.chain(*map(self._lines, self.logs)):
            key, wrote, value, began, ended = json.loads(line)
            histories[key][wrote, value, began] = Step(wrote, value, began, ended or math.inf)
        return [why for steps in histories.values() if (why := violation(list(steps.values())))]

    def _lines(self, client):
        return log.read_text().split("\n")[:-1] if (log := self.logs[client]).exists() else []


def test_histories_are_linearizable(site, tmp_path, key):
    with Crowd(site, tmp_path, f"{key}/") as crowd:
        clients = [crowd.start(style) for style in ("blocking", "async") * 2]
        crowd.let_work(*clients)
        for stopped in clients:
            stopped.send_signal(signal.SIGSTOP)
            crowd.let_work(*(client for client in clients if client is not stopped))
            stopped.send_signal(signal.SIGCONT)
        for name in {"hybrid": ["fastpath", "core"], "micro": ["gate"], "macro": []}[site.mode]:
            site.kill(name)
            crowd.let_work(*clients)
        while len(clients) > 1:
            clients.pop().kill()
            crowd.let_work(*clients)
    assert not crowd.violations()


@pytest.mark.parametrize("kernel", ["hybrid"], indirect=True)
def test_they_are_not_if_a_client_ignores_recalls(site, tmp_path, key):
    with Crowd(site, tmp_path, f"{key}/") as crowd:
        crowd.start("blocking", "deaf"), crowd.start("async")
        assert "had replaced it" in eventually(crowd.violations)[0]


def some_order_explains(history):
    def explains(order):
        held = FIRST
        for place, step in enumerate(order):
            held = step.value if step.wrote else held
            if step.value != held or any(later.ended < step.began for later in order[place:]):
                return False
        return True

    return any(map(explains, itertools.permutations(history)))


def test_the_checker_agrees_with_trying_every_order():
    chance, verdicts = random.Random(1), set()
    for _ in range(1000):
        times, history = chance.sample(range(100), 10), []
        for place in range(5):
            wrote, (began, ended) = place < 2, sorted(times[2 * place : 2 * place + 2])
            lost = wrote and chance.random() < 0.2
            value = place if wrote else chance.choice([FIRST, 0, 1])
            history.append(Step(wrote, value, began, math.inf if lost else ended))
        verdicts.add(verdict := some_order_explains(history))
        assert (violation(history) is None) == verdict, history
    assert verdicts == {True, False}
