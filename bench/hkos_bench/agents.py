"""`hkos bench agents`: the same agents on the same engine, through the kernel and without it."""

import asyncio
import random
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from statistics import median

import hkos
from hkos import dial, operator
from hkos.abi import core
from hkos.abi.chat import Message, Prompt, Reply
from hkos.abi.errors import Unavailable
from hkos.supervisor import scratch
from hkos_bench.report import Report, progress
from hkos_fastpath.inference.engine import models
from hkos_fastpath.inference.engine.client import Engine
from hkos_fastpath.line import Line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEAMS, AGENTS_PER_TEAM, TURNS = ("north", "south"), 8, 4
SYSTEM_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 1200, 60, 16

CONFIG = f"""
[kernel]
listen = "127.0.0.1:0"
token_budget = "10000000/day"
[models.default]
model = "{MODEL}"
""" + "".join(f'[domains.{team}]\n[agents.{team}]\ndomain = "{team}"\n' for team in TEAMS)

# Each of these is one token, and so is a full stop.
WORDS = """
order customer account policy payment address package item price store letter number office report
manager delivery return question answer service check send read keep change find ask before after
every late early small large new old broken missing open closed
""".split()

Ask = Callable[[list[Message]], Awaitable[Reply]]
Join = Callable[[str], AbstractAsyncContextManager[Ask]]


def run(options: Namespace) -> Report:
    if not models.installed():
        raise Unavailable(f"this benchmark needs the embedded engine. {models.HOW_TO_INSTALL}")
    models.fetch(MODEL)
    direct, kernel = [], []
    for number in range(1, max(1, options.runs) + 1):
        seed = random.randrange(2**32)
        direct.append(asyncio.run(_direct(seed)))
        kernel.append(asyncio.run(_through_kernel(seed)))
        progress(f"pair {number}: {direct[-1][0]:.1f} s direct, {kernel[-1][0]:.1f} s with HKOS")
    figures = {
        "speedup_vs_direct": median(d[0] / k[0] for d, k in zip(direct, kernel, strict=True))
    }
    for side, runs in (("direct", direct), ("kernel", kernel)):
        for name, values in zip(
            ("seconds", "prompt_tokens", "output_tokens"), zip(*runs, strict=True), strict=True
        ):
            figures[f"{side}_{name}"] = median(values)
    method = (
        f"Real model, {MODEL}. {len(TEAMS) * AGENTS_PER_TEAM} agents in {len(TEAMS)} domains start"
        f" together. Each domain shares a {SYSTEM_TOKENS}-token system prompt, and each agent takes"
        f" {TURNS} turns of {TURN_TOKENS} new and up to {OUTPUT_TOKENS} output tokens. Both sides"
        " start a new engine, its prefix cache on and empty. The kernel checks keys and budgets"
        f" and writes its log. Medians of {len(direct)} interleaved pairs, on new random text."
    )
    return Report(method, figures, at_least={"speedup_vs_direct": 1.8})


async def _direct(seed: int) -> tuple[float, int, int]:
    calling, answering = dial.make_line()
    worker = [
        sys.executable,
        "-P",
        "-m",
        "hkos_fastpath.inference.engine",
        str(answering.fileno()),
        MODEL,
    ]
    engine = Engine(Line(calling))

    @asynccontextmanager
    async def join(_: str) -> AsyncIterator[Ask]:
        yield lambda messages: engine.generate(
            Prompt(messages, max_tokens=OUTPUT_TOKENS), lambda *_: None
        )

    with (
        calling,
        answering,
        subprocess.Popen(worker, stdin=subprocess.PIPE, pass_fds=[answering.fileno()]),
    ):
        return await _workload(join, seed)


async def _through_kernel(seed: int) -> tuple[float, int, int]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hkos.toml").write_text(CONFIG)
        with scratch.kernel(Path(folder)) as home:
            keys = {team: operator.ask(home, core.CreateKey(team)) for team in TEAMS}

            @asynccontextmanager
            async def join(team: str) -> AsyncIterator[Ask]:
                async with hkos.aconnect(keys[team]) as task:
                    yield lambda messages: task.llm_infer(messages, max_tokens=OUTPUT_TOKENS)

            return await _workload(join, seed)


async def _workload(join: Join, seed: int) -> tuple[float, int, int]:
    """Seconds until the last agent is done, and the tokens in and out."""
    replies: list[Reply] = []

    async def agent(team: str, number: int) -> None:
        messages = [{"role": "system", "content": _prose(f"{seed} {team}", SYSTEM_TOKENS)}]
        async with join(team) as ask:
            for turn in range(TURNS):
                text = _prose(f"{seed} {team} {number} {turn}", TURN_TOKENS)
                messages.append({"role": "user", "content": text})
                replies.append(reply := await ask(messages))
                messages.append(reply.message)

    async with join(TEAMS[0]) as ask:
        await ask([{"role": "user", "content": "Hello."}])  # The model's load is not timed.
    began = time.perf_counter()
    await asyncio.gather(*(agent(team, n) for n in range(AGENTS_PER_TEAM) for team in TEAMS))
    seconds, used = time.perf_counter() - began, [reply.usage for reply in replies]
    return seconds, sum(u.prompt_tokens for u in used), sum(u.completion_tokens for u in used)


def _prose(seed: str, tokens: int) -> str:
    choose = random.Random(seed).choices
    return " ".join(" ".join(choose(WORDS, k=9)) + "." for _ in range(tokens // 10))
