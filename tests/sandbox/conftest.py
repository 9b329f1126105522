import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.sandbox.rig import HOSTS, TIERS, Host


@pytest.fixture(scope="module", params=HOSTS, ids=str)
def host(request: pytest.FixtureRequest) -> Host:
    """Every combination of user, tier and Landlock."""
    chosen: Host = request.param
    chosen.require()
    return chosen


@pytest.fixture(params=TIERS, ids=str)
def tier(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Host:
    """Each tier, for launches from the test's own process."""
    chosen: Host = request.param
    chosen.require()
    for name, value in chosen.lowered.items():
        monkeypatch.setenv(name, value)
    return chosen


@pytest.fixture
def folder() -> Iterator[Path]:
    """Unlike `tmp_path`, this can be handed to another user."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name).resolve()
