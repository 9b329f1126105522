"""One kernel for each mode, and a way to tell whether a read reached it."""

import itertools

import pytest

import hkos
from hkos import operator
from hkos.abi import core
from hkos.home import Home
from tests.e2e.conftest import SHOP, TOOLS
from tests.kernel import MODES
from tests.mcp.kit import Desk

CONFIG = """
[memory]
vectors = false
[domains.support]
shares = [{ to = "billing", memory = ["shared/faq/*"] }]
[domains.billing]
[agents.reader]
domain = "support"
[agents.writer]
domain = "support"
tools = ["ticket", "memory_*"]
[agents.payer]
domain = "billing"
"""

_names = itertools.count()


class Site(Desk):
    def ask(self, order):
        return operator.ask(Home(self.home), order)

    def key(self, agent):
        return self.ask(core.CreateKey(agent))

    def connect(self, agent, **narrowing):
        return hkos.connect(self.key(agent), **narrowing)


@pytest.fixture(scope="package", params=MODES)
def kernel(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coherence")
    (folder / "shop.py").write_text(SHOP)
    (folder / "ledger").mkdir()
    with Site(folder, CONFIG + TOOLS, mode=request.param) as kernel:
        yield kernel


@pytest.fixture
def site(kernel, monkeypatch):
    monkeypatch.setenv("HKOS_HOME", str(kernel.home))
    return kernel


@pytest.fixture
def key():
    return f"shared/faq/{next(_names)}"


@pytest.fixture
def reader(site):
    with site.connect("reader") as task:
        yield task


@pytest.fixture
def writer(site):
    with site.connect("writer") as task:
        yield task
