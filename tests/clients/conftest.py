import time

import pytest

from tests.clients.rig import QUIET, Office
from tests.e2e.doors import APIS
from tests.modelserver import ModelServer


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="package", params=APIS)
def scripted(request, tmp_path_factory):
    """One kernel for each API that a backend can speak, so each door is relayed and translated."""
    with ModelServer() as model:
        served = f'url = "{model.url}"\napi = "{request.param}"'
        with Office(tmp_path_factory.mktemp("office"), served) as office:
            office.model = model
            yield office


@pytest.fixture
def office(scripted, monkeypatch):
    """The scripted kernel with no news, and this process's clients pointed at it."""
    scripted.since_ns = time.time_ns()
    scripted.model.requests.clear()
    scripted.point_clients(monkeypatch)
    return scripted
