"""The `[audit]` table: where checkpoints and old segments go."""

import os
from pathlib import Path

from msgspec.structs import replace

from hkos_policies import amounts
from hkos_policies.problems import ConfigError, at
from hkos_policies.schema import Audit, Config


def settle(audit: Audit, folder: Path) -> Audit:
    """Anchor its paths without visiting them: they may lie on a mount that hangs."""

    def anchored(written: str) -> str:
        if "\0" in written:
            raise ConfigError(f"{written!r} is no path")
        return os.path.normpath(folder.absolute() / os.path.expanduser(written))  # noqa: PTH111 - it never raises

    with at("retention"):
        amounts.duration_ns(audit.retention)
    if any("\0" in word for command in audit.witness_commands for word in command):
        raise ConfigError("witness_commands: a word holds a zero byte")
    witnesses = list(map(anchored, audit.witness_folders))
    archive = audit.archive and anchored(audit.archive)
    settled = replace(audit, witness_folders=witnesses, archive=archive)
    if len(set(settled.folders)) < len(settled.folders):
        raise ConfigError("give each witness, and the archive, a folder of its own")
    return settled


def check_commands(config: Config, folder: Path) -> None:
    """A witness's command is not confined, so no sandbox may write a file that it names."""
    named = [
        Path(os.path.realpath(folder / word))
        for command in config.audit.witness_commands
        for word in command
        if os.path.isfile(folder / word)  # noqa: PTH113 - it never raises
    ]
    for section in ("agents", "tools", "mcp"):
        for name, entry in getattr(config, section).items():
            for file in named:
                if any(map(file.is_relative_to, entry.write)):
                    raise ConfigError(
                        f"witness_commands: [{section}.{name}] may write {file}, which a command"
                        " names; move it out of that grant"
                    )
