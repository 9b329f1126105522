"""Builds a cache entry: hub to safetensors, to GGUF, to OpenVINO IR, from wherever a model starts.

The pipeline can read GGUF itself, but rebuilds its graph each time, which doubles the load.
"""

import re
import sys
from pathlib import Path

import gguf
from httpx2 import HTTPError
from huggingface_hub import errors, snapshot_download
from msgspec import json

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine import convert
from hkos_fastpath.inference.engine.models import GRAPH
from hkos_fastpath.inference.engine.runtime import cause, genai

SETTINGS = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def prepare(source: Path | str, folder: Path) -> None:
    """Fill an empty folder from a path or a hub id."""
    packed = folder / "model.gguf"
    try:
        if isinstance(source, str):
            source = _download(source, folder)
        if source == folder:
            return
        print("Converting the model, which happens only once", file=sys.stderr)
        if source.is_dir():
            convert.convert(source, packed)
        else:
            packed.symlink_to(source)
        _unpack(packed)
    except (ValueError, LookupError, TypeError, gguf.QuantError) as fault:
        raise Unavailable(f"its files are damaged, or of an unknown form: {fault!r}") from fault
    except RuntimeError as fault:
        raise Unavailable(f"OpenVINO refuses it: {cause(fault)}") from fault


def _download(repo: str, folder: Path) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo) or repo.endswith(".gguf"):
        raise Unavailable("it is neither a file, a folder nor a hub id such as owner/name")
    try:
        settings = Path(snapshot_download(repo, allow_patterns=[*SETTINGS, GRAPH]))
        # The folder is named after the commit, so the weights will match these settings.
        commit = settings.name
        if (settings / GRAPH).exists():
            wanted = ["openvino_*", "*.json", "*.jinja"]
            snapshot_download(repo, revision=commit, allow_patterns=wanted, local_dir=folder)
            return folder
        convert.check(settings)
        return Path(snapshot_download(repo, revision=commit, allow_patterns=["model*.safetensors"]))
    except errors.RepositoryNotFoundError as fault:
        raise Unavailable("the hub has no such model, or it needs HF_TOKEN") from fault
    except (HTTPError, errors.HFValidationError, OSError) as fault:
        raise Unavailable(f"the download failed: {' '.join(str(fault).split())[:300]}") from fault


def _unpack(packed: Path) -> None:
    """Replace a GGUF file with the IR that OpenVINO saves beside it as it loads."""
    fields = gguf.GGUFReader(packed).fields
    kind = fields["general.architecture"].contents()
    window = fields[f"{kind}.context_length"].contents()
    save = {"enable_save_ov_model": True}
    genai.ContinuousBatchingPipeline(packed, genai.SchedulerConfig(), "CPU", save, save)
    packed.unlink()
    packed.with_name("config.json").write_bytes(json.encode({"max_position_embeddings": window}))
