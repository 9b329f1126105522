import os

import pytest

from hkos_fastpath.inference.engine import models


@pytest.fixture(scope="session")
def local_extra() -> None:
    if not models.installed():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("the `local` extra is not installed")


@pytest.fixture(scope="session")
def model(local_extra: None) -> str:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    models.fetch(name)
    return name
