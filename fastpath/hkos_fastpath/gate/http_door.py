"""The HTTP port. `GET /health` says whether calls are being served, for probes that have no key."""

import socket
from typing import Any

import uvicorn

from hkos_fastpath.gate.gate import Gate


class HttpDoor:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def open(self, listener: socket.socket) -> None:
        config = uvicorn.Config(
            self, http="httptools", ws="none", lifespan="off", log_config=None, access_log=False
        )
        config.load()
        server = self._server = uvicorn.Server(config)
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])

    async def __call__(self, scope: dict[str, Any], _receive: Any, send: Any) -> None:
        if scope["path"] != "/health":
            status, body = 404, b'{"error": "no such path"}'
        elif self._gate.attachment.ready.is_set():
            status, body = 200, b'{"serving": true}'
        else:
            status, body = 503, b'{"serving": false}'
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
