"""The route of /mcp. Each key has an endpoint of its own, so no session works under another."""

import re
from typing import TYPE_CHECKING

from hkos.abi.tasks import AT_MCP
from hkos_fastpath.gate.gate import Gate
from hkos_fastpath.gate.http.callers import Caller, task_name
from hkos_fastpath.gate.http.exchange import Exchange, Rejected
from hkos_fastpath.tools.mcp.loading import load
from hkos_policies.schema import Config

if TYPE_CHECKING:
    from hkos_fastpath.gate.mcp.endpoint import Endpoint

_LOCAL = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


class McpDoor:
    def __init__(self, gate: Gate, config: Config) -> None:
        self._gate, self._config = gate, config
        self._endpoints: dict[str, Endpoint] = {}

    async def serve(self, caller: Caller, exchange: Exchange) -> None:
        # Host proves nothing here: a page that has rebound its name makes the two agree.
        if b"origin" in exchange.headers and not _LOCAL.fullmatch(exchange.header(b"origin")):
            raise Rejected(403, "Denied", "/mcp serves no web page but those of this host")
        name = task_name(exchange) or AT_MCP
        await load("hkos_fastpath.gate.mcp.endpoint")
        from hkos_fastpath.gate.mcp.endpoint import Endpoint

        if (key := caller.session.key) not in self._endpoints:
            self._endpoints[key] = Endpoint(
                self._gate, self._config, lambda: self._endpoints.pop(key)
            )
        await self._endpoints[key].serve(caller, name, exchange)
