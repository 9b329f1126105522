"""Puts a new configuration in force.

The supervisor leads, since it says what a restarted process boots with. Changing that is the point
of no return: from then on, whatever dies comes back with the new configuration.
"""

import asyncio
import logging
import socket
from contextlib import closing, suppress
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from hkos import operator, wire
from hkos.abi import core
from hkos.abi.errors import KernelError, Unavailable
from hkos.address import address
from hkos.home import Home
from hkos.supervisor.keeper import Keeper
from hkos.supervisor.plan import Plan, check_secrets
from hkos.supervisor.status import RELOAD_SOCKET
from hkos_fastpath.calls import Adopt
from hkos_policies import people, policy
from hkos_policies.problems import ConfigError
from hkos_policies.schema import Config

PATIENCE_S = 20
BOOT_KEYS = ("listen", "window_ms", "aging_ms", "approval_webhook", "approval_webhook_env")


def needs_restart(old: Config, new: Config) -> list[str]:
    """The changes that running processes cannot take on, by name."""

    def launched(config: Config) -> dict[str, object]:
        tables: dict[str, object] = {f"[kernel] {k}": getattr(config.kernel, k) for k in BOOT_KEYS}
        tables["[memory]"] = config.memory
        # A sandbox that is running could not be kept from a new folder.
        fixed = (key for key in config.audit.__struct_fields__ if key != "retention")
        tables |= {f"[audit] {key}": getattr(config.audit, key) for key in fixed}
        tables |= {f"[models.{name}]": model for name, model in config.models.items()}
        return tables | {f"[mcp.{name}]": replace(s, pack=None) for name, s in config.mcp.items()}

    was, now = launched(old), launched(new)
    changed = [name for name in was | now if was.get(name) != now.get(name)]
    if any(server.command for server in old.mcp.values()):  # They would go on as the old user.
        kept = (name for name in old.domains if name in new.domains)
        moved = (name for name in kept if old.domains[name].run_as != new.domains[name].run_as)
        changed += [f"[domains.{name}] run_as" for name in moved]
    return changed


def listen(home: Home) -> socket.socket:
    """It lies in a folder that only the kernel's user can enter."""
    (home.run / RELOAD_SOCKET).unlink(missing_ok=True)
    with address(home.run / RELOAD_SOCKET) as name:
        return socket.create_server(name, family=socket.AF_UNIX)


class Reloading:
    def __init__(
        self, plan: Plan, kernel: list[Keeper], spawner: Keeper, reader: Keeper | None = None
    ) -> None:
        self._plan, self._kernel, self._shared = plan, kernel, reader is not None
        self._helpers = [spawner, reader] if reader else [spawner]
        self._one_at_a_time = asyncio.Lock()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Takes a configuration and its path, and answers with why it refuses them, if it does."""
        with closing(writer), suppress(EOFError, OSError, ValueError):
            request = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            config, path = msgpack.decode(request, type=tuple[Config, str])
            async with self._one_at_a_time:
                if not (objection := self._objection(config)):
                    await self._swap(config, Path(path))
            writer.write(wire.frame(msgpack.encode(objection)))

    def _objection(self, config: Config) -> str:
        changes = needs_restart(self._plan.config, config)
        # The other way is never refused: removing the last user must not wait for a restart.
        if not self._shared and people.serves_others(config):
            changes.append("a private kernel into one that other users share")
        if changes:
            return f"only a restart can change {', '.join(changes)}; run hkos down, then hkos up"
        try:
            check_secrets(config)
        except ConfigError as error:
            return f"{error} (the kernel has the environment that it was started with)"
        return ""

    async def _swap(self, config: Config, path: Path) -> None:
        self._plan.config, self._plan.path = config, path
        rules = policy.build(config)
        verb = core.Reload(rules, msgpack.encode(Adopt(config, rules)))
        try:
            async with asyncio.timeout(PATIENCE_S):
                for keeper in self._helpers:
                    await keeper.greet_again()
                while not await self._tell(verb):
                    await asyncio.sleep(0.1)
        except (TimeoutError, KernelError) as error:
            logging.error("restarting the kernel, which did not take a reload: %r", error)
            for keeper in (*self._helpers, *self._kernel):
                await keeper.restart()
        self._helpers[0].on_change()

    async def _tell(self, verb: core.Reload) -> bool:
        if all(keeper.serving for keeper in self._kernel):
            with suppress(Unavailable, OSError):
                await asyncio.to_thread(operator.ask, self._plan.home, verb)
                return True
        return False
