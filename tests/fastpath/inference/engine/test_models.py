import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine import models


@pytest.fixture
def source(model: str) -> Path:
    """The small model's safetensors."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hkos" / "models"


def test_the_client_and_a_cached_model_need_nothing_of_the_extra(model: str) -> None:
    script = f"""
import sys
from hkos_fastpath.inference.engine import client, models
assert models.installed() and models.is_cached({model!r}) and models.fetch({model!r}).is_dir()
assert not {{"openvino", "numpy", "gguf", "huggingface_hub"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_the_extra_fetching_says_how_to_get_it(
    cache: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(sys.modules, "openvino_genai", None)
    with pytest.raises(Unavailable, match="pip install"):
        models.fetch(models.DEFAULT_MODEL)


def test_concurrent_callers_convert_a_folder_once(
    source: Path, cache: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    assert not models.is_cached(str(source))
    with ThreadPoolExecutor() as pool:
        [folder] = set(pool.map(models.fetch, [str(source)] * 3))
    assert models.is_cached(str(source))
    assert capfd.readouterr().err.count("Converting") == 1
    assert [entry for entry in cache.iterdir() if entry.is_dir()] == [folder]


def test_a_file_that_changes_is_another_model(tmp_path: Path) -> None:
    file = tmp_path / "model.gguf"
    file.write_text("one")
    before = models.location(str(file))
    file.write_text("other")
    assert models.location(str(file)) != before


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "gpt2"}, "type is gpt2"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "rotary"),
        ("config.json", {"hidden_size": "big"}, "hidden_size"),
        ("tokenizer.json", {"pre_tokenizer": None}, "tokenizer"),
        ("tokenizer_config.json", {"chat_template": None}, "chat template"),
        ("config.json", {}, "no safetensors"),
    ],
)
def test_an_unsupported_model_is_refused_and_leaves_nothing(
    source: Path, cache: Path, tmp_path: Path, file: str, change: dict[str, object], cause: str
) -> None:
    for original in source.glob("*.json"):
        fields = json.loads(original.read_bytes()) | (change if original.name == file else {})
        (tmp_path / original.name).write_text(json.dumps(fields))
    with pytest.raises(Unavailable, match=cause):
        models.fetch(str(tmp_path))
    assert not any(entry.is_dir() for entry in cache.iterdir())


def test_a_missing_or_damaged_file_is_refused(
    local_extra: None, cache: Path, tmp_path: Path
) -> None:
    file = tmp_path / "model.gguf"
    with pytest.raises(Unavailable, match="neither a file"):
        models.fetch(str(file))
    file.write_text("no model")
    with pytest.raises(Unavailable, match="damaged"):
        models.fetch(str(file))


def test_tokens_are_those_of_the_models_own_tokenizer(model: str) -> None:
    from hkos_fastpath.inference.engine.runtime import genai
    from hkos_fastpath.inference.engine.tokens import Tokens

    tokens = Tokens(genai.Tokenizer(models.fetch(model)))
    text = "It's  1250 é\n\n\t🙂<|im_end|>"
    # As the `tokenizers` package reads tokenizer.json.
    ids = [1589, 506, 256, 33, 34, 37, 32, 26411, 1116, 197, 10813, 38887, 2]
    assert tokens.encode(text) == ids
    assert tokens.encode(text * 1000) == ids * 1000
    assert b"".join(map(tokens.spell, ids)) == text.encode()
