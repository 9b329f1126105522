"""Reads `hkos.toml`. Anything that it does not understand is an error."""

import re
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from hkos_policies import keeping, packs, paging
from hkos_policies.policy import build
from hkos_policies.problems import ConfigError, at, unknown
from hkos_policies.schema import (
    Agent,
    Audit,
    Config,
    Domain,
    Kernel,
    Mcp,
    Memory,
    Model,
    Share,
    Table,
    Tool,
)

T = TypeVar("T", bound=Table)

MAX_BYTES = 4 << 20
SECTIONS: dict[str, type[Table]] = {
    "models": Model,
    "domains": Domain,
    "agents": Agent,
    "tools": Tool,
    "mcp": Mcp,
}
SANDBOX_KEYS = "read", "write", "env", "memory_mb", "hosts", "secrets"
NAMES: dict[type[Table], str] = {Model: r"[\w./:-]+", Tool: r"[\w-]{1,128}|[\w-]{0,127}\*"}


def load(path: Path, *, here: bool = True) -> Config:
    """The configuration, with its paths made absolute, if a policy can be built from it.

    One that is not to run `here` may name paths that this host lacks.
    """
    with at(str(path)):
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ConfigError(f"it is larger than the limit of {MAX_BYTES} bytes")
            return parse(data.decode("utf-8-sig"), path.resolve().parent, here=here)
        except OSError as error:
            raise ConfigError(f"{error.strerror}; hkos init writes a configuration") from None
        except UnicodeError:
            raise ConfigError("it is not UTF-8 text; save it as UTF-8") from None


def parse(text: str, folder: Path, *, here: bool = True) -> Config:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"not valid TOML: {error}") from None
    _refuse_strangers(document, Config)
    anchor = partial(_anchored, folder, strict=here)
    sections = {name: _section(name, document.get(name, {}), anchor) for name in SECTIONS}
    for name, agent in sections["agents"].items() if here else ():
        with at(f"[agents.{name}]"):
            sections["agents"][name] = paging.settle(agent, folder)
    named = _table({"packs": document.get("packs", [])}, Config).packs
    used = [(pack, "") for pack in named]
    used += [(server.pack, f"{name}_") for name, server in sections["mcp"].items() if server.pack]
    if used:
        tools = packs.overlay(packs.tables(used), document.get("tools", {}))
        sections["tools"] = _section("tools", tools, anchor)
    with at("[kernel]"):
        kernel = _table(document.get("kernel", {}), Kernel)
        listen_address(kernel)
        if kernel.approval_webhook:
            with at("approval_webhook"):
                check_url(kernel.approval_webhook)
    with at("[memory]"):
        memory = _memory(_table(document.get("memory", {}), Memory), sections["models"], anchor)
    with at("[audit]"):
        audit = keeping.settle(_table(document.get("audit", {}), Audit), folder)
        config = Config(kernel, packs=named, audit=audit, memory=memory, **sections)
        if here:
            keeping.check_commands(config, folder)
    if not config.domains:
        # With no domain defined, a misspelt one has no budget to slip out of.
        config = replace(config, domains={a.domain: Domain() for a in config.agents.values()})
    build(config)
    return config


def listen_address(kernel: Kernel) -> tuple[str, int]:
    found = re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", kernel.listen.strip())
    if not found or int(found[2]) > 65535 or "/" in found[1]:
        raise ConfigError(f'listen: {kernel.listen!r} is no address; write it as "127.0.0.1:7437"')
    return found[1], int(found[2])


def _section(section: str, entries: object, anchor: Callable[[str], str]) -> dict[str, Any]:
    if not isinstance(entries, dict):
        raise ConfigError(f"write each of the {section} as a table, [{section}.NAME]")
    kind, tables = SECTIONS[section], {}
    for name, entry in entries.items():
        with at(f"[{section}.{name}]"):
            if not re.fullmatch(NAMES.get(kind, r"[\w-]{1,64}"), name, re.ASCII):
                raise ConfigError("a name is up to 64 letters, digits, _ and -")
            tables[name] = _settle(_table(entry, kind), anchor)
    return tables


def _memory(memory: Memory, models: dict[str, Model], anchor: Callable[[str], str]) -> Memory:
    if memory.model and memory.server:
        raise ConfigError("give either model or server")
    if memory.server:
        with at("server"):
            if memory.server not in models:
                raise unknown("model", memory.server, models)
            if not models[memory.server].url or models[memory.server].api == "messages":
                raise ConfigError("name a model that has a url, and speaks the OpenAI API")
    if memory.model and memory.model.startswith((".", "/", "~")):
        return replace(memory, model=anchor(memory.model))
    return memory


def _refuse_strangers(entry: dict[str, Any], kind: type[Table]) -> None:
    for key in entry:
        if key not in kind.__struct_fields__:
            raise unknown("key", key, kind.__struct_fields__)


def _table(entry: object, kind: type[T]) -> T:
    if not isinstance(entry, dict):
        raise ConfigError("this must be a table of keys, under a [header] of its own")
    if any(isinstance(entry[key], dict) for key in entry.keys() - {*kind.__struct_fields__}):
        raise ConfigError(
            'it holds an unknown table; quote a name with a dot, as [models."gpt-4.1"]'
        )
    _refuse_strangers(entry, kind)
    if isinstance(entry.get("shares"), list):
        with at("shares"):
            entry["shares"] = [_table(share, Share) for share in entry["shares"]]
    try:
        return convert(entry, kind)
    except ValidationError as error:
        what, _, where = str(error).partition(" - at `$.")
        raise ConfigError(f"{where.rstrip('`')}: {what}" if where else what) from None


def _settle(entry: Table, anchor: Callable[[str], str]) -> Table:
    """Check what a type cannot, and anchor paths to the file's own folder."""
    match entry:
        case Tool(python=str(), command=[_, *_]):
            raise ConfigError("give either python or command")
        case Mcp() if bool(entry.url) == bool(entry.command):
            raise ConfigError("give either command or url")
        case Mcp(url=str(url)):
            check_url(url)
            _refuse_idle(entry, "a server with a url", *SANDBOX_KEYS)
        case Mcp(key_env=str()):
            raise ConfigError("key_env needs a url")
        case Tool(python=None, command=[]):
            sandboxed = *SANDBOX_KEYS, "max_output_kb", "warm", "shared_result", "domain"
            _refuse_idle(entry, "a tool with neither python nor command", *sandboxed)
        case Tool(warm=True, python=None):
            raise ConfigError("warm: only a python tool can be kept warm")
        case Tool() | Mcp() if twice := entry.env.keys() & entry.secrets:
            raise ConfigError(f"{min(twice)} is in both env and secrets; leave it out of one")
        case Tool() | Mcp() | Agent():
            read, write = list(map(anchor, entry.read)), list(map(anchor, entry.write))
            return replace(entry, read=read, write=write)
        case Model(url=str() | [*_]):
            if not 0 < len(entry.urls) == len(set(entry.urls)):
                raise ConfigError("url: list each server once, and at least one")
            for url in entry.urls:
                check_url(url)
        case Model(key_env=str()):
            raise ConfigError("key_env needs a url; the embedded engine takes no key")
        case Model() if idle := {"server", "share_cache", "saved_prompts"} & {*to_builtins(entry)}:
            raise ConfigError(f"{min(idle)} needs a url; it does nothing for the embedded engine")
        case Model(model=str(model)) if model.startswith((".", "/", "~")):
            return replace(entry, model=anchor(model))
    return entry


def _refuse_idle(entry: Table, what: str, *keys: str) -> None:
    for key in keys:
        if key in to_builtins(entry):
            raise ConfigError(
                f"{key}: {what} runs in no sandbox of the kernel's, so this does nothing"
            )


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or url != "".join(url.split()):
        raise ConfigError('url: write it as "http://127.0.0.1:8000/v1"')
    if parts.username or parts.password:
        raise ConfigError("url: it holds a secret; name a variable in key_env instead")


def _anchored(folder: Path, written: str, *, strict: bool) -> str:
    try:
        return str((folder / Path(written).expanduser()).resolve(strict=strict))
    except (OSError, RuntimeError, ValueError):
        raise ConfigError(f"the path {written!r} does not exist, seen from {folder}") from None
