"""The ways in which agents reach the embedded engine. Each starts one with nothing cached."""

import asyncio
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path

import hkos
from hkos import dial, operator, python
from hkos.abi import core
from hkos.abi.chat import Prompt, Reply
from hkos.abi.syscalls import Priority
from hkos.supervisor import scratch
from hkos_bench.agents.workloads import TEAMS, Ask, Join
from hkos_fastpath.inference.engine.client import Engine
from hkos_fastpath.line import Line

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CONFIG = f"""
[kernel]
listen = "127.0.0.1:0"
token_budget = "10000000/day"
[models.default]
model = "{MODEL}"
""" + "".join(
    f'[domains.{team}]\n[agents.{team}]\ndomain = "{team}"\npriority = "urgent"\n' for team in TEAMS
)


@contextmanager
def bare_engine(model: str) -> Iterator[Engine]:
    """A worker with no kernel."""
    calling, answering = dial.make_line()
    fd = answering.fileno()
    worker = python.module("hkos_fastpath.inference.engine", str(fd), model)
    with calling, answering, subprocess.Popen(worker, stdin=subprocess.PIPE, pass_fds=[fd]):
        yield Engine(Line(calling))


@contextmanager
def direct(*, one_at_a_time: bool = False) -> Iterator[Join]:
    turn: AbstractAsyncContextManager[None] = asyncio.Lock() if one_at_a_time else nullcontext()
    with bare_engine(MODEL) as engine:

        async def ask(prompt: Prompt, hear: Callable[[], None] | None) -> Reply:
            async with turn:
                return await engine.generate(prompt, lambda text, *_: text and hear and hear())

        yield lambda *_: nullcontext(ask)


@contextmanager
def kernel() -> Iterator[Join]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hkos.toml").write_text(CONFIG)
        with scratch.kernel(Path(folder)) as home:
            keys = {team: operator.ask(home, core.CreateKey(team)) for team in TEAMS}

            @asynccontextmanager
            async def join(team: str, priority: Priority) -> AsyncIterator[Ask]:
                async def ask(prompt: Prompt, hear: Callable[[], None] | None) -> Reply:
                    if not hear:
                        return await task.llm_infer(prompt.messages, max_tokens=prompt.max_tokens)
                    stream = task.llm_stream(prompt.messages, max_tokens=prompt.max_tokens)
                    async for _ in stream:
                        hear()
                    return stream.reply

                async with hkos.aconnect(keys[team], priority=priority) as task:
                    yield ask

            yield join
