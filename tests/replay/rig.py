"""A shop with every kind of rule, and ways to question its log."""

import json
from contextlib import contextmanager, suppress

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi.chat import ToolCall
from hkos.home import Home
from hkos_policies import loader
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.replay.otherwise import whatif
from tests.e2e.conftest import SHOP, Shop
from tests.modelserver import Answer, ModelServer

CONFIG = """
[models.default]
url = "URL"
[models.large]
url = "URL"

[domains.support]
shares = [{ to = "billing", tools = ["pay", "lookup"] }]
[domains.billing]

[agents.clerk]
domain = "support"
tools = ["lookup", "pay", "ticket", "payroll", "tweet", "inbox", "send_money", "visit"]
risk_budget = "2000/hour"
[agents.borrower]
domain = "billing"
tools = ["pay", "lookup"]
models = ["default"]
token_budget = 100000
[agents.trainee]
domain = "support"
tools = ["pay", "ticket", "send_money"]
observe = true

[tools.lookup]
python = "shop:lookup"
effect = "read"
trusted = ["account"]
deny_if = "args.order == 'secret'"
[tools.pay]
python = "shop:refund"
write = ["./ledger"]
risk = "args.amount"
approve_if = "args.amount > 500"
deny_if = "args.amount == 13"
known = ["house-*"]
targets = ["account"]
[tools.ticket]
python = "shop:ticket"
effect = "read"
[tools.payroll]
python = "shop:lookup"
effect = "read"
trusted = ["*"]
confidential = true
[tools.tweet]
python = "shop:nap"
effect = "read"
public = true
[tools.inbox]
effect = "read"
trusted = ["sender"]
[tools.send_money]
risk = "args.amount"
[tools.visit]
effect = "read"
"""


class Desk(Shop):
    def __init__(self, folder, url, mode):
        self.text = CONFIG.replace("URL", url)
        super().__init__(folder, self.text, mode)

    @property
    def log(self):
        return Reader(Home(self.home))

    def order(self, verb):
        return operator.ask(Home(self.home), verb)

    def new_key(self, agent):
        return self.order(core.CreateKey(agent))

    def edited(self, *edits):
        """The configuration, with each first of two texts replaced by the second."""
        text = self.text
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        return text

    def whatif(self, *edits):
        return whatif(self.log, loader.parse(self.edited(*edits), self.folder))


@contextmanager
def desk(folder, monkeypatch, mode="hybrid"):
    """Its model makes the call that the last message spells out, if it spells one."""
    (folder / "shop.py").write_text(SHOP)
    (folder / "ledger").mkdir()
    with ModelServer() as model:
        model.answer = _obey
        with Desk(folder, model.url, mode) as kernel:
            monkeypatch.setenv("HKOS_HOME", str(kernel.home))
            yield kernel


def _obey(body):
    with suppress(ValueError, TypeError):
        tool, args = json.loads(bytes.fromhex(body["messages"][-1]["content"]))
        return Answer(calls=[ToolCall("1", tool, json.dumps(args))])
    return Answer()


def calling(tool, **args):
    """In hex, so that the user's message is no source of a target."""
    return {"role": "user", "content": json.dumps([tool, args]).encode().hex()}


def pay(task, amount, account="house-1", *, key=None, **more):
    """The refusal, if there is one."""
    try:
        task.irrev_commit("pay", {"amount": amount, "account": account, **more}, key=key)
    except hkos.KernelError as error:
        return error
    return None
