"""What passes between the engine's client and its worker: one request on each connection."""

from msgspec import Struct, msgpack

from hkos.abi.chat import Prompt, Reply
from hkos.abi.errors import Refusal

YIELD, RESUME = b"yield", b"resume"


class Count(Struct, frozen=True, tag=True):
    prompt: Prompt
    domain: str | None = None


class Ticket(Struct, frozen=True):
    """On whose behalf the scheduler sends a request."""

    domain: str
    weight: float
    task: str
    priority: int


class Generate(Struct, frozen=True, tag=True):
    prompt: Prompt
    ticket: Ticket | None = None
    """With one, any number of `YIELD` and `RESUME` frames may follow."""


class Embed(Struct, frozen=True, tag=True):
    """The one request that the embedding model's worker takes."""

    texts: list[str]


class Embedded(Struct, frozen=True, tag=True):
    vectors: list[list[float]]


class Counted(Struct, frozen=True, tag=True):
    tokens: int


class Piece(Struct, frozen=True, tag=True):
    text: str
    tokens: int


class Finished(Struct, frozen=True, tag=True):
    reply: Reply


class Refused(Struct, frozen=True, tag=True):
    refusal: Refusal


Request = Count | Generate
Answer = Counted | Piece | Finished | Embedded | Refused

requests: msgpack.Decoder[Request] = msgpack.Decoder(Request)
answers: msgpack.Decoder[Answer] = msgpack.Decoder(Answer)
