"""One kernel for a module, with two domains and a scripted model."""

from contextlib import contextmanager

import pytest

import hkos
from tests.e2e.conftest import SHOP, TOOLS, Shop
from tests.mcp.kit import Desk
from tests.modelserver import ModelServer

CONFIG = """
[memory]
vectors = false

[domains.shop]
shares = [{ to = "bank", memory = ["shared/faq/*", "shared/rates"] }]

[domains.bank]

[agents.weak]
domain = "shop"
tools = ["ticket", "memory_*"]

[agents.strong]
domain = "shop"
tools = ["pay", "memory_*"]
risk_budget = 10000

[agents.plain]
domain = "shop"

[agents.teller]
domain = "bank"
tools = ["memory_search"]
"""


class Office(Desk, Shop):
    def task(self, agent, **narrowing):
        return hkos.connect(key=self.key_of(agent), **narrowing)

    def key_of(self, agent):
        keys = self.__dict__.setdefault("keys", {})
        return keys.get(agent) or keys.setdefault(agent, self.key(agent))


@contextmanager
def opened(folder, mode="hybrid", extra=""):
    (folder / "shop.py").write_text(SHOP)
    (folder / "ledger").mkdir()
    with ModelServer() as model, pytest.MonkeyPatch.context() as patch:
        served = f'[models.default]\nurl = "{model.url}"\n'
        with Office(folder, CONFIG, TOOLS, served, extra, mode=mode) as kernel:
            patch.setenv("HKOS_HOME", str(kernel.home))
            kernel.model = model
            yield kernel


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("office")) as kernel:
        yield kernel
