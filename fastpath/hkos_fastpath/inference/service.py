"""The inference service: merges what can be merged, and hands the rest to its model's pool."""

import socket
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import json
from msgspec.structs import replace

from hkos.abi.chat import Reply
from hkos.abi.errors import Unavailable
from hkos.router import Router
from hkos_fastpath.calls import Answer, Count, Events, Generate, Pass, Progress, Retune
from hkos_fastpath.inference import attempts, vectorizing
from hkos_fastpath.inference.backend import Backend
from hkos_fastpath.inference.embeddings import Embeddings
from hkos_fastpath.inference.engine.client import Engine
from hkos_fastpath.inference.engine.models import HOW_TO_INSTALL
from hkos_fastpath.inference.lane import Lane
from hkos_fastpath.inference.pool import Pool
from hkos_fastpath.inference.servers.server import Servers
from hkos_fastpath.inference.twins import Feed, Twins
from hkos_fastpath.inference.upstream import Upstream
from hkos_fastpath.line import Line
from hkos_fastpath.memory.calls import Vectorize
from hkos_fastpath.settings import Settings
from hkos_policies.policy import Tenancy, models, tenancy
from hkos_policies.schema import Model

Part = Progress | Events


class Inference:
    def __init__(self, router: Router, settings: Settings) -> None:
        self._call, self._models = router.call, models(settings.config)
        self._weights: dict[str, float] = {}
        self._pools: dict[str, Pool] = {}
        servers = Servers(settings.cache_secret)
        for name, model in self._models.items():
            if backends := _backends(name, model, settings, servers):
                lane = Lane(model, settings.config.kernel, self._weights)
                self._pools[name] = Pool(name, lane, backends)
        self._tune(tenancy(settings.config))
        self._replies, self._answers = Twins[Part, Reply](), Twins[Part, Answer]()
        self._embeddings = Embeddings(self._relay, settings.config.kernel.window_ms / 1000)
        router.serve({Count: self.count, Generate: self.generate, Pass: self.relay}, to=["gate"])
        router.serve({Retune: self.retune}, to=["gate"])
        self._memory_server, line = (
            settings.config.memory.server,
            settings.descriptors.get("embedder"),
        )
        self._encoder = Engine(Line(socket.socket(fileno=line))) if line else None
        router.serve({Vectorize: self.vectorize}, to=["context"])

    async def retune(self, call: Retune) -> None:
        self._tune(call.tenancy)

    async def count(self, call: Count) -> int:
        return await self._pool(call.model).backends[0].count(call.prompt, call.domain)

    async def generate(self, call: Generate) -> Reply:
        prompt, pool = call.prompt, self._pool(call.model)

        async def run(report: Callable[[Progress], object]) -> Reply:
            text = json.encode((call.name, prompt.tools, prompt.messages))
            return await pool.run(
                call, text, partial(attempts.generate, call, report), streamed=True
            )

        # With no temperature, the engine is greedy and a server is not.
        if prompt.temperature or (prompt.temperature is None and self._models[call.model].url):
            return await run(self._call)
        key = call.domain, call.model, call.name, call.stream, json.encode(prompt)
        tell = partial(self._tell, call.call)
        return await self._replies.run(key, call.priority, lambda feed: run(feed.put), tell)

    def relay(self, call: Pass) -> Awaitable[Answer]:
        if call.path == "/embeddings":
            return self._embeddings.embed(call, partial(self._call, Progress(call.call, "", 0)))
        if not call.deterministic or call.acts:
            return self._relay(call)
        key = call.domain, call.model, call.path, call.body, *sorted(call.headers.items())
        tell = partial(self._tell, call.call)
        return self._answers.run(key, call.priority, partial(self._relay, call), tell)

    async def vectorize(self, call: Vectorize) -> list[list[float]]:
        if server := self._memory_server:
            send = partial(self._embeddings.embed, on_dispatch=lambda: None)
            name = self._models[server].model or server
            return await vectorizing.from_server(send, server, name, call)
        if not self._encoder:
            raise Unavailable("there is no embedding model")
        return await self._encoder.embed(call.texts)

    async def _relay(self, call: Pass, feed: Feed[Part] | None = None) -> Answer:
        pool = self._pools[call.model]
        has_understudy = len(pool.backends) > 1 or bool(self._models[call.model].fallback)
        report, send = (feed.put, feed.send) if feed else (self._call, self._call)
        make = partial(attempts.relay, call, report, send, has_understudy)
        try:
            return await pool.run(call, call.text, make, streamed=call.stream)
        except attempts.Declined as declined:
            return declined.answer

    def _tell(self, call: str, part: Part) -> Awaitable[None]:
        return self._call(replace(part, call=call))

    def _tune(self, tenants: dict[str, Tenancy]) -> None:
        for name, pool in self._pools.items():
            self._weights.update(tenants[name])
            for backend in pool.backends:
                backend.share_among(tenants[name])

    def _pool(self, model: str) -> Pool:
        if pool := self._pools.get(model):
            return pool
        raise Unavailable(f"the embedded engine is not installed. {HOW_TO_INSTALL}")


def _backends(name: str, model: Model, settings: Settings, servers: Servers) -> list[Backend]:
    if line := settings.descriptors.get(f"engine {name}"):
        return [Engine(Line(socket.socket(fileno=line)))]
    return [Upstream(url, model, settings.secrets.get(name), servers) for url in model.urls]
