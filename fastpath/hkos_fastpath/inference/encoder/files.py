"""Finds an embedding model's files, in a folder or on the hub. It imports none of the extra.

Run as a module, it fetches one, so that the worker inherits no thread or socket of the download.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine import lifeline, models
from hkos_fastpath.inference.engine.fetcher import run_apart

DEFAULT_MODEL = "ibm-granite/granite-embedding-107m-multilingual"
HOW_TO_INSTALL = 'run `pip install ".[local]"` in the HKOS checkout, or set server under [memory]'
NEEDED = ("config.json", "modules.json", "1_Pooling/config.json", "tokenizer.json")
WEIGHTS = "model.safetensors"


def installed() -> bool:
    return models.installed() and find_spec("tokenizers") is not None


def identity(model: str) -> str:
    """Differs between models, and once a folder's weights are replaced."""
    if (weights := Path(model, WEIGHTS)).is_absolute() and weights.is_file():
        return f"{model} {weights.stat().st_size} {weights.stat().st_mtime_ns}"
    return model


def find(model: str) -> Path | None:
    """Without the network. The loader has made a folder's path absolute."""
    if Path(model).is_absolute():
        return Path(model)
    try:
        folder = _snapshot(model, local_files_only=True)
    except Unavailable:
        return None
    return None if lacks(folder) else folder


def fetch(model: str) -> Path:
    try:
        folder = find(model) or _snapshot(model, local_files_only=False)
        if missing := lacks(folder):
            raise Unavailable(f"it has no {missing}; name a sentence-transformers model")
    except Unavailable as fault:
        raise Unavailable(f'cannot get the embedding model "{model}": {fault}') from fault
    return folder


def fetch_apart(model: str) -> Path:
    return Path(run_apart(__name__, model))


def lacks(folder: Path) -> str | None:
    return next((name for name in (*NEEDED, WEIGHTS) if not (folder / name).is_file()), None)


def _snapshot(repo: str, *, local_files_only: bool) -> Path:
    # The hub's client reads this as it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from httpx2 import HTTPError
    from huggingface_hub import errors, snapshot_download

    wanted = [*NEEDED, WEIGHTS]
    try:
        return Path(
            snapshot_download(repo, allow_patterns=wanted, local_files_only=local_files_only)
        )
    except errors.RepositoryNotFoundError as fault:
        raise Unavailable("the hub has no such model, or it needs HF_TOKEN") from fault
    except (HTTPError, errors.HFValidationError, OSError) as fault:
        raise Unavailable(f"the download failed: {' '.join(str(fault).split())[:300]}") from fault


if __name__ == "__main__":
    lifeline.hold()
    try:
        print(fetch(sys.argv[1]))
    except Unavailable as error:
        print(error)
        sys.exit(1)
