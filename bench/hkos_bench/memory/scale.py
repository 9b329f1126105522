"""How long a search takes in a large memory, as an agent sees it."""

import asyncio
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import psutil
from msgspec import json

import hkos
from hkos import operator
from hkos.abi import core
from hkos.abi.errors import Unavailable
from hkos.supervisor import scratch
from hkos_bench import recordings
from hkos_bench.report import Report, progress

FULL_SIZE, TARGET_MS, SEARCHES, PATIENCE_S = 100_000, 20, 200, 600
DIMENSIONS, VOCABULARY, ENTRY_WORDS, QUERY_WORDS = 384, 50_000, 30, 8
EPISODE, WRITERS, TAGS = 100, 32, 20

_WORDS = [f"w{rank}" for rank in range(VOCABULARY)]
_ZIPF = list(accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))


class _Embedder(BaseHTTPRequestHandler):
    """Gives each text a vector at random. Comparing with one costs the same, whatever it is."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        texts = json.decode(self.rfile.read(int(self.headers["content-length"])))["input"]
        vectors = (memoryview(random.randbytes(DIMENSIONS)).cast("b").tolist() for _ in texts)
        body = json.encode({"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)]})
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.wfile.write(head % len(body) + body)


def run(items: int) -> Report:
    with _embedder() as url, tempfile.TemporaryDirectory() as name:
        models = {"vectors": {"url": url, "server": "other"}}
        config = {"agents": {"reader": {}}, "models": models, "memory": {"server": "vectors"}}
        with recordings.kernel(Path(name), config) as home:
            progress(f"writing {items:,} entries")
            asyncio.run(_fill(key := operator.ask(home, core.CreateKey("reader")), items))
            progress("searching")
            kernel = [psutil.Process(each.pid) for each in scratch.running(home).processes]
            with hkos.connect(key) as task:
                figures = _measure(task, kernel)
    return Report(
        f"Speed: {items:,} entries of {ENTRY_WORDS} synthetic words, in Zipf's proportions, and"
        f" queries of {QUERY_WORDS}, through a real kernel and the SDK. A simulated server gives"
        f" vectors of {DIMENSIONS} dimensions at once. Times are medians of {SEARCHES} searches,"
        " and include the trip to that server and the reading of ten results.",
        {"search_items": items} | figures,
        at_most={"search_ms": TARGET_MS} if items >= FULL_SIZE else {},
    )


def _measure(task: hkos.Task, kernel: list[psutil.Process]) -> dict[str, float]:
    chance = random.Random(0)

    def search_ms(**filters: Any) -> float:
        query, began = _text(chance, QUERY_WORDS), time.perf_counter()
        if note := task.memory.search(query, k=10, **filters).note:
            raise Unavailable(f"a timed search did not use every vector: {note}")
        return (time.perf_counter() - began) * 1e3

    def after_write_ms() -> float:
        task.memory.put(f"late/{chance.random()}", _text(chance, ENTRY_WORDS), kind="episodic")
        return search_ms()

    before_bytes, began = sum(each.memory_info().rss for each in kernel), time.perf_counter()
    while note := task.memory.search(_WORDS[0]).note:
        if time.perf_counter() - began > PATIENCE_S:
            raise Unavailable(note)
    first_s, plain = time.perf_counter() - began, [search_ms() for _ in range(SEARCHES)]
    return {
        "search_ms": median(plain),
        "search_p99_ms": quantiles(plain, n=100)[-1],
        "search_by_tag_ms": median(search_ms(tags=["tag0"]) for _ in range(SEARCHES)),
        "search_by_prefix_ms": median(search_ms(prefix="tag0/") for _ in range(SEARCHES)),
        "search_after_write_ms": median(after_write_ms() for _ in range(SEARCHES)),
        "first_search_s": first_s,
        "index_mb": (sum(each.memory_info().rss for each in kernel) - before_bytes) / 2**20,
    }


async def _fill(key: str, items: int) -> None:
    async def write_episodes() -> None:
        for first in starts:
            async with hkos.aconnect(key) as task:
                for n in range(first, min(items, first + EPISODE)):
                    tag, text = f"tag{n % TAGS}", _text(chance, ENTRY_WORDS)
                    await task.memory.put(f"{tag}/{n}", text, kind="episodic", tags=[tag])

    starts, chance = iter(range(0, items, EPISODE)), random.Random(1)
    await asyncio.gather(*(write_episodes() for _ in range(WRITERS)))


def _text(chance: random.Random, length: int) -> str:
    return " ".join(chance.choices(_WORDS, cum_weights=_ZIPF, k=length))


@contextmanager
def _embedder() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Embedder) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
