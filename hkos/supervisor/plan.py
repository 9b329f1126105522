"""What to run: each process, with the descriptors, secrets and environment that it needs."""

import hashlib
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Raw, msgpack

from hkos import dial, python
from hkos.home import Home
from hkos.placement import CORE, MODES, Boot
from hkos.supervisor.tools import sandbox_secrets, spawner_spec
from hkos_fastpath.inference.encoder import files as encoder
from hkos_fastpath.inference.engine import models as engine
from hkos_fastpath.settings import Settings
from hkos_policies import policy
from hkos_policies.loader import check_url
from hkos_policies.problems import ConfigError, at
from hkos_policies.schema import Config, Mcp, Model

_PYTHON = ("HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_SANDBOX = ("PATH", "TMPDIR", "HKOS_SANDBOX_TIER", "HKOS_LANDLOCK_ABI")
_NETWORK = ("SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
# By default glibc maps each large buffer afresh, and a busy kernel then pays for every page again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
# Threads that index come and go, and each would leave an arena behind. Search needs no pool.
_SEARCH = {"MALLOC_ARENA_MAX": "4", "OPENBLAS_NUM_THREADS": "1"}
_HUB = ("HF_", "XDG_CACHE_HOME", "TERM", "COLUMNS")


@dataclass(frozen=True)
class Program:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    descriptors: list[int]
    greeting: Callable[[], bytes] | None = None
    """A frame for its standard input. It is made anew each time, so that a reload lasts."""


@dataclass(frozen=True)
class Group:
    """Processes that share state, so that when one dies all start again."""

    programs: list[Program]
    ready_fd: int | None = None
    """Each of a kernel group's processes writes a byte to this pipe once it serves."""
    on_demand: socket.socket | None = None
    """Start it only when this line is first dialled."""


@dataclass
class Plan:
    home: Home
    config: Config
    path: Path | None
    mode: str
    unconfined: bool
    doors: dict[str, socket.socket]
    """The gate's listeners."""
    _lines: dict[str, tuple[socket.socket, socket.socket]] = field(default_factory=dict)

    def kernel(self) -> list[Group]:
        """The core's group, then the fast path's if it has one of its own."""
        placed = MODES[self.mode].processes
        core = [name for name, services in placed.items() if services[0] in CORE]
        groups = []
        for names in filter(None, (core, [name for name in placed if name not in core])):
            ready, signal = os.pipe()
            groups.append(Group([self._kernel_process(name, signal) for name in names], ready))
        return groups

    def helpers(self) -> list[Group]:
        """The spawner's group, then each engine's, the embedding model's and the witnesses'."""

        def spec() -> bytes:
            return msgpack.encode(spawner_spec(self.config, self.path, self.home, self.unconfined))

        sandbox_secrets(self.config)  # so that a missing one stops the start, and not the spawner
        lines = [self._line("spawner")[1].fileno(), self._line("proxy")[0].fileno()]
        arguments = python.module("hkos_sandbox.spawner", *map(str, lines))
        groups = [Group([Program("spawner", arguments, _environment(*_SANDBOX), lines, spec)])]
        for name, model in self._embedded().items():
            # A model that nobody asked for is not downloaded until somebody does.
            groups.append(self._worker(f"engine {name}", "engine", model, bool(self.config.models)))
        if local := local_embedder(self.config):
            groups.append(self._worker("embedder", "encoder", local, at_once=False))
        if self.config.audit.witness_folders or self.config.audit.witness_commands:
            cwd = str(self.path.parent if self.path else self.home.root)
            arguments = python.module("hkos.steward.witnessing", str(self.home.root), cwd)
            environment = _environment(*_SANDBOX, *_NETWORK) | witness_variables(self.config)
            groups.append(Group([Program("witnesses", arguments, environment, [], self._audit)]))
        return groups

    def steward(self) -> Program:
        """One round of its work."""
        arguments = python.module("hkos.steward", str(self.home.root))
        return Program("steward", arguments, _environment("TMPDIR"), [], self._audit)

    def reader(self, listener: socket.socket) -> Group:
        """What answers other users' queries, for a kernel that is shared."""

        def rules() -> bytes:
            return msgpack.encode(policy.build(self.config))

        passed = [listener.fileno()]
        arguments = python.module("hkos.reader", str(listener.fileno()), str(self.home.root))
        return Group([Program("reader", arguments, _environment(*_SANDBOX), passed, rules)])

    def _worker(self, name: str, package: str, model: str, at_once: bool) -> Group:
        answering = self._line(name)[1]
        line, module = answering.fileno(), f"hkos_fastpath.inference.{package}"
        arguments = python.module(module, str(line), model, str(self.home.root))
        worker = Program(name, arguments, _environment(*_SANDBOX, *_NETWORK, *_HUB), [line])
        return Group([worker], on_demand=None if at_once else answering)

    def _kernel_process(self, name: str, ready_fd: int) -> Program:
        services, secrets = MODES[self.mode].processes[name], {}
        descriptors: dict[str, int] = {}
        if "gate" in services:
            descriptors |= {name: door.fileno() for name, door in self.doors.items()}
        lines = ["spawner"] if "tools" in services else []
        if "inference" in services:
            lines += [f"engine {model}" for model in self._embedded()]
            lines += ["embedder"] if local_embedder(self.config) else []
            secrets = provider_keys(self.config)
        server_secrets = server_keys(self.config) if "tools" in services else {}
        descriptors |= {line: self._line(line)[0].fileno() for line in lines}
        if "tools" in services:
            descriptors["proxy"] = self._line("proxy")[1].fileno()
        cache_secret = _cache_secret(self.home) if "inference" in services else b""
        hook = webhook(self.config) if "inference" in services else None
        core_only, port = services[-1] in CORE, self.doors["http"].getsockname()[1]
        mark = _embedder_mark(self.config)

        def boot() -> bytes:
            held = secrets, descriptors, cache_secret, server_secrets, hook, port, mark
            settings = msgpack.encode(None if core_only else Settings(self.config, *held))
            rules = policy.build(self.config)
            told = Boot(self.mode, name, str(self.home.root), rules, ready_fd, Raw(settings))
            return msgpack.encode(told)

        environment = _environment() if core_only else _environment(*_SANDBOX, *_NETWORK)
        environment |= _ALLOCATOR | (_SEARCH if "context" in services else {})
        passed = [ready_fd, *descriptors.values()]
        return Program(name, python.module("hkos.process"), environment, passed, boot)

    def _audit(self) -> bytes:
        return msgpack.encode(self.config.audit)

    def _embedded(self) -> dict[str, str]:
        local = {name: m for name, m in policy.models(self.config).items() if not m.url}
        return {
            name: m.model or engine.DEFAULT_MODEL for name, m in local.items() if engine.installed()
        }

    def _line(self, name: str) -> tuple[socket.socket, socket.socket]:
        if name not in self._lines:
            self._lines[name] = dial.make_line()
        return self._lines[name]


def local_embedder(config: Config) -> str | None:
    """The model that memory's vectors come from, if it runs on this host."""
    if config.memory.vectors and not config.memory.server and encoder.installed():
        return config.memory.model or encoder.DEFAULT_MODEL
    return None


def _embedder_mark(config: Config) -> str:
    if local := local_embedder(config):
        model = encoder.identity(local)
    elif config.memory.vectors and (server := config.memory.server):
        model = f"{server} {config.models[server].model}"
    else:
        return ""
    return hashlib.sha256(f"{model} {config.memory.text_prefix}".encode()).hexdigest()[:12]


def _cache_secret(home: Home) -> bytes:
    """It is kept, since some providers refuse a conversation whose beginning has changed."""
    if not (path := home.keys / "cache.secret").exists() or path.stat().st_size < 32:
        path.write_bytes(os.urandom(32))
    return path.read_bytes()


def webhook(config: Config) -> str | None:
    if (variable := config.kernel.approval_webhook_env) is None:
        return config.kernel.approval_webhook
    with at(f"[kernel]: approval_webhook_env: ${variable}"):
        check_url(url := os.environ.get(variable, "").strip())
    return url


def check_secrets(config: Config) -> None:
    """That the environment holds each one that `config` names."""
    provider_keys(config)
    server_keys(config)
    sandbox_secrets(config)
    webhook(config)
    witness_variables(config)


def witness_variables(config: Config) -> dict[str, str]:
    if missing := [name for name in config.audit.witness_env if name not in os.environ]:
        raise ConfigError(f"[audit]: witness_env: ${missing[0]} is not set; set it")
    return {name: os.environ[name] for name in config.audit.witness_env}


def provider_keys(config: Config) -> dict[str, str]:
    return _keys("models", config.models)


def server_keys(config: Config) -> dict[str, str]:
    return _keys("mcp", config.mcp)


def _keys(section: str, entries: Mapping[str, Model | Mcp]) -> dict[str, str]:
    keys = {n: os.environ.get(e.key_env, "").strip() for n, e in entries.items() if e.key_env}
    for name, key in keys.items():
        if not (key and key.isascii() and key.isprintable()):
            variable = entries[name].key_env
            raise ConfigError(f"[{section}.{name}]: key_env: ${variable} holds no key; set it")
    return keys


def _environment(*names: str) -> dict[str, str]:
    """Only what is named, or begins like a name that ends in `_`: LANG is not LANGSMITH_API_KEY."""
    wanted = (*_PYTHON, *names)
    prefixes = tuple(name for name in wanted if name.endswith("_"))
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper() in wanted or name.upper().startswith(prefixes)
    }
