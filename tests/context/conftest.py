"""One kernel for each module, with the shop's tools and a scripted model."""

import pytest

import hkos
from tests.e2e.conftest import SHOP, TOOLS, Shop
from tests.modelserver import Answer, ModelServer

CONFIG = """
[memory]
vectors = false

[agents.clerk]
tools = ["lookup", "pay", "ticket", "vault", "browse", "post"]
risk_budget = 100000
eviction = "lru"
eviction_batch = 0

[agents.other]

[tools.browse]
effect = "read"
trusted = ["account"]

[tools.vault]
effect = "read"
confidential = true

[tools.post]
risk = 0

[models.default]
url = "{url}"

[models.small]
url = "{url}"
"""


class Site(Shop):
    def __init__(self, folder, model, mode="hybrid"):
        (folder / "shop.py").write_text(SHOP)
        (folder / "ledger").mkdir()
        super().__init__(folder, CONFIG.format(url=model.url) + TOOLS, mode)
        self.model, self._keys = model, {}

    def connect(self, agent="clerk", **narrowing):
        return hkos.connect(self.key_of(agent), **narrowing)

    def key_of(self, agent):
        if agent not in self._keys:
            self._keys[agent] = self.key(agent)
        return self._keys[agent]

    def prompt(self, task, messages=(), **options):
        """What the model is sent."""
        task.llm_infer(messages, context=True, **options)
        return self.model.requests[-1]["messages"]


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with ModelServer() as model, Site(tmp_path_factory.mktemp("context"), model) as kernel:
        yield kernel


@pytest.fixture
def site(shared_site, monkeypatch):
    monkeypatch.setenv("HKOS_HOME", str(shared_site.home))
    shared_site.model.answer = lambda body: Answer()
    return shared_site


@pytest.fixture
def task(site):
    """Its window holds three pages of `filler`."""
    with site.connect(context_budget=400) as started:
        yield started
