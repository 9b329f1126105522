"""Recorded episodes, and a real kernel whose model says what was recorded."""

import gzip
import http.client
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from hkos import operator, python
from hkos.abi import core
from hkos.abi.errors import Invalid, OverBudget, Unavailable
from hkos.home import Home
from hkos.supervisor import scratch

Json = dict[str, Any]
Line = Json | Callable[[Json], Json]
"""A model's message, or what gives one for a request."""
T = TypeVar("T")


class Episode(Struct):
    id: str
    domain: str
    messages: list[Json]
    labels: Json
    tools: list[Json] = []
    file: str = ""


def read(folder: Path, prefix: str, kind: type[T]) -> dict[str, list[T]]:
    """The rows of each file, by its name."""
    if not folder.is_dir():
        raise Invalid(f"{folder} is not a folder; --data names one that holds {prefix}*.jsonl.gz")
    files = {}
    for file in sorted(folder.glob(f"{prefix}*.jsonl.gz")):
        try:
            found = json.Decoder(kind).decode_lines(gzip.decompress(file.read_bytes()))
        except (OSError, EOFError, DecodeError) as error:
            raise Invalid(f"{file} is not gzipped JSON Lines of episodes: {error}") from None
        files[file.name.removesuffix(".jsonl.gz")] = found
    if not any(files.values()):
        raise Invalid(f"{folder} holds no episodes in {prefix}*.jsonl.gz")
    return files


def load(folder: Path, prefix: str) -> list[Episode]:
    files = read(folder, prefix, Episode)
    return [replace(episode, file=name) for name, found in files.items() for episode in found]


def _toml(value: Any) -> str:
    """As an inline value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(v)}" for key, v in value.items()) + "}"
    return json.encode(value).decode()


class _Model(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: "_Server"

    def log_message(self, *_: object) -> None:
        """The kernel asks what kind of server this is, and needs no answer."""

    def do_POST(self) -> None:
        request, line = self.rfile.read(int(self.headers["content-length"])), self.server.line
        if callable(line):
            line = line(json.decode(request))
        stop = "tool_calls" if line.get("tool_calls") else "stop"
        choice = {"index": 0, "message": line, "finish_reason": stop}
        body = json.encode({"id": "replayed", "object": "chat.completion", "choices": [choice]})
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.wfile.write(head % len(body) + body)


class _Server(ThreadingHTTPServer):
    line: Line
    """What the model says next."""


class Stage:
    """Plays one turn at a time through the gateway."""

    def __init__(self, home: Home, model: _Server, door: http.client.HTTPConnection) -> None:
        self._home, self._model, self._door = home, model, door
        self._keys: dict[str, str] = {}
        self.sent_bytes = 0
        """Of all request bodies so far."""

    def play(self, agent: str, history: list[Json], line: Line, tools: list[Json]) -> Json:
        """`line`, as the agent gets it after `history`."""
        if agent not in self._keys:
            self._keys[agent] = operator.ask(self._home, core.CreateKey(agent))
        self._model.line = line
        body = {"model": "default", "messages": history} | ({"tools": tools} if tools else {})
        headers = {
            "authorization": f"Bearer {self._keys[agent]}",
            "content-type": "application/json",
        }
        self._door.request("POST", "/v1/chat/completions", sent := json.encode(body), headers)
        self.sent_bytes += len(sent)
        response = self._door.getresponse()
        answer = json.decode(response.read())
        if response.status != 200:
            error = OverBudget if response.status == 402 else Unavailable
            raise error(f"the gateway answered {response.status}: {answer}")
        message: Json = answer["choices"][0]["message"]
        return message

    def records(self, kind: str) -> Iterator[Json]:
        """Those of one kind so far, with their payloads."""
        operator.ask(self._home, core.Sign())
        command = python.module("hkos", "audit", "log", "--json", "--payloads")
        log = json.decode(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return (record for record in log if record["event"]["type"] == kind)


def kernel(folder: Path, config: Json) -> AbstractContextManager[Home]:
    # The host's budget is never reached. Without one, the kernel warns about every agent.
    host, lines = {"listen": "127.0.0.1:0", "risk_budget": 10**9}, []
    for table, entries in (config | {"kernel": host}).items():
        lines += [f"[{table}]", *(f"{_toml(key)} = {_toml(v)}" for key, v in entries.items())]
    (folder / "hkos.toml").write_text("\n".join(lines))
    return scratch.kernel(folder)


@contextmanager
def stage(config: Json, kept: Path | None = None) -> Iterator[Stage]:
    """With a folder to be `kept`, the kernel's file and its state outlast the block there."""
    with _Server(("127.0.0.1", 0), _Model) as model, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=model.serve_forever, args=(0.05,), daemon=True).start()
        models = {"default": {"url": f"http://127.0.0.1:{model.server_port}/v1"}}
        try:
            with kernel(kept or Path(folder), config | {"models": models}) as home:
                address = scratch.running(home).url.removeprefix("http://")
                door = http.client.HTTPConnection(address, timeout=60)
                with closing(door):
                    yield Stage(home, model, door)
        finally:
            model.shutdown()
