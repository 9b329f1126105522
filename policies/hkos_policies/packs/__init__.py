"""Ready-made rules for well-known tools. A pack gives rules, and never a right."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hkos.abi.policy import closest
from hkos_policies.problems import ConfigError, unknown

Tables = dict[str, dict[str, Any]]


def names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).parent.glob("*.toml"))


def text(name: str) -> str:
    if name not in names():
        raise unknown("pack", name, names())
    return Path(__file__).with_name(f"{name}.toml").read_text()


def tables(used: Iterable[tuple[str, str]]) -> Tables:
    """The tool tables of each pack in `used`, under the prefix that goes with it."""
    found: Tables = {}
    for pack, prefix in dict.fromkeys(used):
        for name, table in tomllib.loads(text(pack))["tools"].items():
            if prefix + name in found:
                raise ConfigError(f"two packs have rules for {prefix}{name}; use one of them")
            found[prefix + name] = table
    return found


def overlay(packed: Tables, own: Tables) -> Tables:
    """The user's closest table wins key by key, so no pack can shadow a pattern of theirs."""
    merged = {name: table | (closest(own, name) or {}) for name, table in packed.items()}
    for name, table in merged.items():
        if table.get("effect", "irreversible") != "irreversible" and "risk" not in own.get(
            name, {}
        ):
            table.pop("risk", None)
    return own | merged
