"""Where vectors come from: the real worker with a real model, a server, and the configuration."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from hkos import dial
from hkos.abi.errors import Invalid, Unavailable
from hkos.supervisor.reloading import needs_restart
from hkos_fastpath.calls import Answer
from hkos_fastpath.inference.encoder import files
from hkos_fastpath.inference.engine.client import Engine
from hkos_fastpath.inference.vectorizing import from_server
from hkos_fastpath.line import Line
from hkos_fastpath.memory.calls import Vectorize
from hkos_policies.loader import parse
from hkos_policies.problems import ConfigError
from tests.kernel import Kernel, need

SMALL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def small():
    need(files.installed(), "the `local` extra is not installed")
    return files.fetch(SMALL)


@contextmanager
def worker(model):
    calling, answering = dial.make_line()
    fd = answering.fileno()
    command = [sys.executable, "-m", "hkos_fastpath.inference.encoder", str(fd), str(model)]
    with calling, answering, subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[fd]) as p:
        yield p, Engine(Line(socket.socket(fileno=calling.detach())))


async def test_the_confined_worker_agrees_with_the_models_onnx_export(small):
    with worker(SMALL) as (process, engine):
        vectors = np.array(await engine.embed(["The cat sat on the mat.", "word " * 900]))
        assert "Seccomp:\t2" in Path(f"/proc/{process.pid}/status").read_text()
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    exported = [[0.1302, -0.0158, -0.0367, 0.0580], [-0.0412, -0.0937, 0.0099, 0.0749]]
    assert vectors[:, :4] == pytest.approx(np.array(exported), abs=0.003)


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "does not load"),
        ("model.safetensors", "cut short", "does not load"),
        ("modules.json", '[{"type": "sentence_transformers.models.Dense"}]', "Dense"),
    ],
)
async def test_a_model_that_cannot_be_run_says_why(small, tmp_path, name, content, says):
    (tmp_path / "1_Pooling").mkdir()
    for each in {*files.NEEDED, files.WEIGHTS} - {name}:
        (tmp_path / each).symlink_to((small / each).resolve())
    if content:
        (tmp_path / name).write_text(content)
    with worker(tmp_path) as (_, engine), pytest.raises(Unavailable, match=says):
        await engine.embed(["text"])


def test_pull_and_doctor_know_of_the_model(small, tmp_path):
    config = f'[models.default]\nurl = "http://127.0.0.1:1/v1"\n[memory]\nmodel = "{SMALL}"'
    kernel = Kernel(tmp_path, config)
    assert kernel.cli("pull") == f"{SMALL} is ready in {small}\n"
    kernel.configure(config.replace(SMALL, "nobody/nothing"))
    finding = next(
        f for f in json.loads(kernel.run("doctor", "--json").stdout) if f["name"] == "search"
    )
    assert (finding["status"], finding["fix"]) == ("warn", "hkos pull")


async def served(status, body):
    async def send(_):
        return Answer(status, {}, json.dumps(body).encode())

    return await from_server(send, "vectors", "name", Vectorize("d", ["a", "b"], 1))


async def test_a_servers_vectors_are_put_in_order():
    data = [{"index": 1, "embedding": [2]}, {"index": 0, "embedding": [1]}]
    assert await served(200, {"data": data}) == [[1], [2]]


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, {"error": "secret is too long"}, Invalid),
        (401, {"error": "secret"}, Unavailable),
        (200, "secret", Unavailable),
        (200, {"data": [{"index": 0, "embedding": [1]}]}, Unavailable),
        (200, {"data": [{"index": n, "embedding": []} for n in (0, 1)]}, Unavailable),
    ],
)
async def test_a_servers_fault_is_named_without_quoting_it(status, body, kind):
    with pytest.raises(kind, match=r"models\.vectors") as raised:
        await served(status, body)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("table", "says"),
    [
        ('server = "local"\nmodel = "a/b"', "either model or server"),
        ('server = "lokal"', "local"),
        ('server = "local"', "has a url"),
        ('model = "./absent"', "does not exist"),
        ("index_mb = 0", "index_mb"),
    ],
)
def test_a_bad_memory_table_is_refused(tmp_path, table, says):
    with pytest.raises(ConfigError, match=rf"\[memory\].*{says}"):
        parse(f"[models.local]\n[memory]\n{table}", tmp_path)


def test_changing_it_takes_a_restart(tmp_path):
    old, new = parse("", tmp_path), parse("[memory]\nvectors = false", tmp_path)
    assert needs_restart(old, new) == ["[memory]"]
