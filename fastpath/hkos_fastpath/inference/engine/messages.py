"""What passes between the engine's client and its worker: one request on each connection."""

from msgspec import Struct, msgpack

from hkos.abi.chat import Prompt, Reply
from hkos.abi.errors import Refusal


class Count(Struct, frozen=True, tag=True):
    prompt: Prompt


class Generate(Struct, frozen=True, tag=True):
    prompt: Prompt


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
Answer = Counted | Piece | Finished | Refused

requests: msgpack.Decoder[Request] = msgpack.Decoder(Request)
answers: msgpack.Decoder[Answer] = msgpack.Decoder(Answer)
