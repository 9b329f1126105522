"""The engine's worker, as a backend."""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from msgspec import DecodeError, msgpack

from hkos.abi.chat import Prompt, Reply
from hkos.abi.errors import Invalid, Unavailable
from hkos.wire import MAX_FRAME_BYTES
from hkos_fastpath.inference.backend import Load, Progress
from hkos_fastpath.inference.engine import messages
from hkos_fastpath.inference.engine.messages import Counted, Finished, Piece, Refused, Ticket
from hkos_fastpath.inference.scheduling.job import Job
from hkos_fastpath.line import Connection, Line

Last = TypeVar("Last", Counted, Finished, messages.Embedded)


class Engine:
    """A call placed while the worker starts, downloads or loads waits for it."""

    tells_load = False

    def __init__(self, line: Line) -> None:
        self._line = line
        self._weights: Mapping[str, float] = {}

    def share_among(self, domains: Mapping[str, float]) -> None:
        self._weights = domains

    def named(self, model: str) -> "Engine":
        return self

    async def check(self) -> Load:
        return Load()

    async def count(self, prompt: Prompt, domain: str | None = None) -> int:
        return (await self._call(messages.Count(prompt, domain), Counted)).tokens

    async def generate(self, prompt: Prompt, progress: Progress, job: Job | None = None) -> Reply:
        ticket = None
        if job:
            ticket = Ticket(job.domain, self._weights.get(job.domain, 1), job.task, job.priority)
        return (await self._call(messages.Generate(prompt, ticket), Finished, progress, job)).reply

    async def embed(self, texts: list[str]) -> list[list[float]]:
        return (await self._call(messages.Embed(texts), messages.Embedded)).vectors

    async def _call(
        self,
        request: messages.Request | messages.Embed,
        last: type[Last],
        progress: Progress | None = None,
        job: Job | None = None,
    ) -> Last:
        try:
            body = msgpack.encode(request)
        except (OverflowError, RecursionError, UnicodeError) as fault:
            raise Invalid(f"the engine cannot take this prompt: {fault}") from None
        if len(body) > MAX_FRAME_BYTES:
            raise Invalid(f"a prompt of {len(body)} bytes is past the limit of {MAX_FRAME_BYTES}")
        try:
            async with self._line.dial(b"engine") as connection:
                connection.send(body)
                if job:
                    job.on_yield = partial(_tell, connection, job)
                    if job.yielded_ns is not None:
                        job.on_yield()
                while True:
                    match messages.answers.decode(await connection.receive()):
                        case Piece(text, tokens) if progress:
                            progress(text, tokens)
                        case Refused(refusal):
                            raise refusal.error()
                        case answer if isinstance(answer, last):
                            return answer
        except (OSError, DecodeError) as fault:
            raise Unavailable("the engine's worker stopped during the call; try again") from fault


def _tell(connection: Connection, job: Job) -> None:
    connection.send(messages.RESUME if job.yielded_ns is None else messages.YIELD)
