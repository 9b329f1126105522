"""An agent's keys for paging. A policy of the operator's own is read here, and never run."""

import re
from importlib.util import decode_source
from pathlib import Path

from msgspec.structs import replace

from hkos_policies.problems import ConfigError, at, unknown
from hkos_policies.schema import EVICTIONS, Agent, Plugin

MAX_PLUGIN_BYTES = 256 << 10
OWN = 'write a policy of your own as "FILE.py:FUNCTION"'


def settle(agent: Agent, folder: Path) -> Agent:
    target, window = agent.context_target, agent.context_budget
    if isinstance(target, int) and window is not None and target > window:
        raise ConfigError(f"context_target: {target} is past context_budget, {window}; lower it")
    if agent.eviction in EVICTIONS:
        return agent
    with at("eviction"):
        if not isinstance(agent.eviction, str):
            raise ConfigError(OWN)
        if not (found := re.fullmatch(r"(.+\.py):(\w+)", agent.eviction)):
            raise ConfigError(f"{unknown('policy', agent.eviction, EVICTIONS)}, or {OWN}")
        path, source = _read(folder, found[1])
        return replace(agent, eviction=Plugin(str(path), found[2], source))


def _read(folder: Path, written: str) -> tuple[Path, str]:
    try:
        if not (path := (folder / Path(written).expanduser()).resolve()).is_file():
            raise ConfigError(f"there is no file {written!r}, seen from {folder}")
        if path.stat().st_size > MAX_PLUGIN_BYTES:
            raise ConfigError(f"{written!r} is larger than the limit of {MAX_PLUGIN_BYTES} bytes")
        return path, decode_source(path.read_bytes())
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise ConfigError(f"{written!r} cannot be read as Python text: {error}") from None
