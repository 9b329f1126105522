"""Finds a model by name, and keeps it in the form that the engine loads: an OpenVINO IR folder.

Importing this needs none of the `local` extra.
"""

import fcntl
import hashlib
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from hkos.abi.errors import Unavailable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HOW_TO_INSTALL = (
    'Run `pip install ".[local]"` in the HKOS checkout to get the embedded engine, '
    "or set `url` under [models.NAME] to use a model server."
)
GRAPH = "openvino_model.xml"
FORMAT = 1
"""Raise it when a conversion's output changes, so that old entries are not used."""


def installed() -> bool:
    return all(find_spec(name) for name in ("openvino_genai", "gguf", "huggingface_hub", "numpy"))


def is_cached(model: str) -> bool:
    try:
        return (location(model) / GRAPH).exists()
    except OSError:
        return False


def location(model: str) -> Path:
    """Where `fetch` puts the model, whether or not it has yet."""
    identity = model
    if source := _on_disk(model):
        if (source / GRAPH).exists():
            return source
        # Files that change are another model.
        files = [source, *sorted(source.glob("*.json")), *sorted(source.glob("*.safetensors"))]
        stats = [(file, file.stat()) for file in files if file.is_file()]
        identity = str([(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats])
    digest = hashlib.sha256(f"{FORMAT} {identity}".encode()).hexdigest()[:12]
    label = re.sub(r"[^\w.-]", "_", (source or Path(model)).name)[:64]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "hkos" / "models" / f"{label}-{digest}"


def fetch(model: str) -> Path:
    """Download and convert a hub id, a folder or a GGUF file, unless that is already done."""
    try:
        folder = location(model)
        if not (folder / GRAPH).exists():
            _fill(folder, model)
    except (Unavailable, OSError) as fault:
        raise Unavailable(f'the engine cannot get model "{model}": {fault}') from fault
    return folder


def _fill(folder: Path, model: str) -> None:
    if not installed():
        raise Unavailable(f"the `local` extra is missing. {HOW_TO_INSTALL}")
    # The hub's client reads this as it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from hkos_fastpath.inference.engine.prepare import prepare

    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / GRAPH).exists():
            return
        staging = folder.parent / f".{folder.name}.partial"
        for leftover in (staging, folder):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir()
        try:
            prepare(_on_disk(model) or model, staging)
            # Or a power cut could leave an entry with empty weights, to be trusted for good.
            for file in filter(Path.is_file, staging.iterdir()):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _on_disk(model: str) -> Path | None:
    path = Path.home() / model[2:] if model.startswith("~/") else Path(model)
    return path.resolve() if path.exists() else None
