"""What the spawner is told of the configuration."""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from hkos.home import Home
from hkos_policies import hosts
from hkos_policies.problems import ConfigError, at
from hkos_policies.schema import TOOL_TIMEOUT_S, Config, Mcp, Tool
from hkos_sandbox import profile

MIN_SECRET_CHARS = 8
MAX_SECRET_CHARS = 1 << 14

_ARGUMENT = re.compile(r"""\bargs\b(?:\s*\.\s*(\w+)\b(?!\s*\()|\[["']([\w-]+)["']\])?""")


def spawner_spec(
    config: Config, path: Path | None, home: Home, unconfined: bool
) -> profile.SpawnerSpec:
    # A kernel that is shared keeps its sockets outside its home.
    doors = [home.doors.resolve()] if home.doors.is_symlink() else []
    secrets = sandbox_secrets(config)

    def confined(entry: Tool | Mcp, path: Path) -> profile.Tool:
        sandbox = profile.Profile(
            read=tuple(entry.read),
            write=tuple(entry.write),
            hide=tuple(map(str, (home.root, path, *doors, *config.audit.folders))),
            cwd=str(path.parent),
            env=entry.env,
            memory_bytes=entry.memory_mb << 20,
        )
        return profile.Tool(
            sandbox,
            command=tuple(entry.command),
            secrets={name: secrets[name] for name in entry.secrets},
            hosts=tuple(str(hosts.parse(each)) for each in entry.hosts),
        )

    servers = {
        name: confined(server, path)
        for name, server in config.mcp.items()
        if path and server.command
    }
    tools = {
        name: replace(
            confined(tool, path),
            python=tool.python,
            timeout_s=tool.timeout_s or TOOL_TIMEOUT_S,
            max_output_bytes=tool.max_output_kb << 10,
            warm=tool.warm,
            shared_result=tool.shared_result,
            judged=judged_arguments(tool),
        )
        for name, tool in config.tools.items()
        if path and (tool.python or tool.command)
    }
    users = {name: domain.run_as for name, domain in config.domains.items()}
    largest = max((t.profile.memory_bytes for t in tools.values() if t.shared_result), default=0)
    return profile.SpawnerSpec(tools, users, unconfined, servers, shared_bytes=2 * largest)


def sandbox_secrets(config: Config) -> dict[str, str]:
    """The value of each variable that a tool or an MCP server is granted."""
    found: dict[str, str] = {}
    for section, entries in (("tools", config.tools), ("mcp", config.mcp)):
        for name, entry in entries.items():
            with at(f"[{section}.{name}]: secrets"):
                found |= {variable: _secret(variable) for variable in entry.secrets}
    return found


def judged_arguments(tool: Tool) -> frozenset[str] | None:
    """Those that a rule reads, or None if it may read any. A rule cannot see behind a handle."""
    rules = [rule for rule in (tool.risk, tool.deny_if, tool.approve_if) if isinstance(rule, str)]
    names = {dotted or quoted for rule in rules for dotted, quoted in _ARGUMENT.findall(rule)}
    names |= {target.partition(".")[0] for target in tool.targets or ()}
    return None if "" in names else frozenset(names)


def _secret(variable: str) -> str:
    value = os.environ.get(variable, "")
    if not value.strip():
        raise ConfigError(
            f"${variable} is not set in the kernel's environment; set it, and start the kernel anew"
        )
    if len(value.strip()) < MIN_SECRET_CHARS:
        raise ConfigError(
            f"${variable} has under {MIN_SECRET_CHARS} characters, so to hide it in results would "
            "garble them; use a longer secret, or give a plain setting in env"
        )
    if len(value) > MAX_SECRET_CHARS or value.encode(errors="replace").decode() != value:
        raise ConfigError(f"${variable} must be UTF-8 text of up to {MAX_SECRET_CHARS} characters")
    return value
