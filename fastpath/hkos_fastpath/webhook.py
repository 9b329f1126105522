"""Tells an operator's own service that a call is held. It says what and why, and no argument."""

import logging

from msgspec import json, to_builtins

from hkos.abi.errors import Unavailable
from hkos.router import Router
from hkos_fastpath.calls import Announce
from hkos_fastpath.inference.http.client import Client

TIMEOUT_S = 10


class Webhook:
    """It runs beside inference, the one service that always has the network."""

    def __init__(self, router: Router, url: str | None) -> None:
        self._client = Client(url, TIMEOUT_S) if url else None
        self._path = "/" if url and url.partition("?")[0].endswith("/") else ""
        router.serve({Announce: self._announce}, to=["gate"])

    async def _announce(self, hold: Announce) -> None:
        if self._client is None:
            return
        # `text` is what chat services show, and an agent may choose a tool's name: keep it out.
        text = f"HKOS holds a call of agent {hold.agent}; see hkos approvals {hold.id}"
        body = json.encode(to_builtins(hold) | {"text": text})
        try:
            response = await self._client.post(
                self._path, {"content-type": "application/json"}, body
            )
        except Unavailable:
            # The cause could quote the address, which is often a secret.
            logging.warning("the webhook could not be reached to announce %s", hold.id)
            return
        if response.status >= 300:
            logging.warning("the webhook answered %d to %s", response.status, hold.id)
        response.close()
