"""The simulated model, served as vLLM serves one: `python -m hkos_bench.modes.server FD [DATA]`.

It answers a ticket faultlessly, and a recorded episode as it was recorded. Standard input is its
lifeline.
"""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import uvicorn
import uvloop
from msgspec import json
from msgspec.structs import replace

from hkos import python
from hkos.abi.chat import Reply, ToolCall, Usage
from hkos_bench.modes import episodes, tickets
from hkos_bench.recordings import Episode, Json
from hkos_bench.traces.server import Request, Server, Spec
from hkos_fastpath.apis import chat, sse

SPEC = Spec()
BYTES_PER_TOKEN = 4
CACHED, UNCACHED = "simulated", "simulated-without-cache"
"""The names of its models."""

Send = Callable[[Json], Awaitable[None]]


@contextmanager
def started(data: Path | None) -> Iterator[str]:
    """Its base address."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = python.module(__name__, str(fd), *([str(data)] if data else []))
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[fd], start_new_session=True
        )
    with process:
        yield f"http://127.0.0.1:{port}/v1"


class Application:
    def __init__(self, recorded: list[Episode]) -> None:
        self._recorded = recorded
        self._server, self._computed_tokens = Server(SPEC, every_token=True), 0
        self._news: dict[Request, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(
        self, scope: Json, receive: Callable[[], Awaitable[Json]], send: Send
    ) -> None:
        body, more = b"", True
        while more:
            part = await receive()
            body, more = body + part.get("body", b""), part.get("more_body", False)
        match scope["path"]:
            case "/v1/chat/completions":
                await self._complete(body, send)
            case "/v1/models":
                listed = [{"id": name, "owned_by": "vllm"} for name in (CACHED, UNCACHED)]
                await _whole(send, 200, json.encode({"object": "list", "data": listed}))
            case "/version" | "/health":  # A release that takes a cache salt.
                await _whole(send, 200, b'{"version":"0.11.0"}')
            case "/metrics":
                name, waiting = b"vllm:num_requests_waiting", len(self._server.waiting)
                await _whole(send, 200, b"# TYPE %b gauge\n%b %d.0\n" % (name, name, waiting))
            case "/v1/reset":  # Empties the cache, and tells the prompt tokens computed meanwhile.
                computed, self._computed_tokens = self._computed_tokens, 0
                self._server = Server(SPEC, every_token=True)
                await _whole(send, 200, json.encode(computed))
            case _:
                await _whole(send, 404, b"{}")

    async def _complete(self, body: bytes, send: Send) -> None:
        asked, writer = json.decode(body), chat.writer(chat.parse(body))
        reply = self._reply(asked)
        written = reply.text + "".join(call.name + call.arguments for call in reply.tool_calls)
        request = _request(asked, len(written) // BYTES_PER_TOKEN + 1)
        self._advance()
        try:
            self._server.submit(request, now_ns=time.monotonic_ns())
        except ValueError as error:
            return await _whole(send, 400, json.encode({"error": {"message": str(error)}}))
        self._news[request] = news = asyncio.Event()
        self._advance()
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        deltas, sent = _deltas(reply), 0
        while request.finished_ns is None:
            await news.wait()
            news.clear()
            due = min(len(deltas), self._server.written(request))
            await _part(send, b"".join(deltas[sent:due]), more=True)
            sent = due
        del self._news[request]
        self._computed_tokens += request.prompt_tokens - request.cached_tokens
        used = Usage(request.prompt_tokens, request.output_tokens, request.cached_tokens)
        ending = writer.end(replace(reply, text="", tool_calls=[], usage=used))
        return await _part(send, b"".join(deltas[sent:]) + ending)

    def _reply(self, asked: Json) -> Reply:
        messages = asked["messages"]
        if "seed" in asked:
            return episodes.said(self._recorded[asked["seed"]].messages[len(messages)])
        if "tools" not in asked:
            return Reply("Hello.", [], "end", Usage(0, 0))
        tool = asked["tool_choice"]["function"]["name"]
        arguments = json.encode(tickets.perfect(messages, tool)).decode()
        return Reply("", [ToolCall(f"call{len(messages)}", tool, arguments)], "tools", Usage(0, 0))

    def _advance(self) -> None:
        for request in self._server.advance(now_ns=(now_ns := time.monotonic_ns())):
            self._news[request].set()
        if self._timer:
            self._timer.cancel()
        if due_ns := self._server.due_ns:
            wait_s = max(0.001, (due_ns - now_ns) / 1e9)
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._advance)


def _request(asked: Json, output_tokens: int) -> Request:
    first, *rest = asked["messages"]
    text = json.encode((first, asked.get("tools"), *rest))
    size = SPEC.block_tokens * BYTES_PER_TOKEN
    pieces = (text[at : at + size] for at in range(0, len(text) - size + 1, size))
    _, *blocks = accumulate(pieces, _chain, initial=hash(asked.get("cache_salt")))
    cached = asked["model"] != UNCACHED
    return Request(len(text) // BYTES_PER_TOKEN + 1, output_tokens, blocks if cached else ())


def _chain(before: int, piece: bytes) -> int:
    return hash((before, piece))


def _deltas(reply: Reply) -> list[bytes]:
    """An event for each token, so that its reader has as much to do as with a real server."""

    def tokens(text: str) -> list[str]:
        return [text[at : at + BYTES_PER_TOKEN] for at in range(0, len(text), BYTES_PER_TOKEN)]

    deltas: list[Json] = [{"content": token} for token in tokens(reply.text)]
    for index, call in enumerate(reply.tool_calls):
        parts: list[Json] = [{"id": call.id, "type": "function", "function": {"name": call.name}}]
        parts += ({"function": {"arguments": token}} for token in tokens(call.arguments))
        deltas += ({"tool_calls": [{"index": index} | part]} for part in parts)
    return [sse.frame(json.encode({"choices": [{"index": 0, "delta": d}]})) for d in deltas]


async def _whole(send: Send, status: int, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status})
    await _part(send, body)


async def _part(send: Send, body: bytes, *, more: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def _serve(listener: socket.socket, recorded: list[Episode]) -> None:
    config = uvicorn.Config(
        Application(recorded),
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=600,
    )
    asyncio.get_running_loop().add_reader(0, os._exit, 0)
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    fd, *data = sys.argv[1:]
    uvloop.run(_serve(socket.socket(fileno=int(fd)), episodes.load(Path(*data)) if data else []))
