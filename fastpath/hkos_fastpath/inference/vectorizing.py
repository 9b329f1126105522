"""Vectors for memory's search, from a configured server."""

import math
from collections.abc import Awaitable, Callable

from msgspec import DecodeError, Struct, json

from hkos.abi.errors import Invalid, Unavailable
from hkos_fastpath.calls import Answer, Pass
from hkos_fastpath.memory.calls import Vectorize

OWN = "memory"
"""Stands for the call and the task in a request that the kernel makes for itself."""
MAX_DIMENSIONS = 8192
TEXT_AT_FAULT = frozenset({400, 413, 422})


class _Vector(Struct):
    index: int
    embedding: list[float]


class _Vectors(Struct):
    data: list[_Vector]


async def from_server(
    send: Callable[[Pass], Awaitable[Answer]], model: str, name: str, call: Vectorize
) -> list[list[float]]:
    body = json.encode({"model": name, "input": call.texts})
    answer = await send(Pass(OWN, OWN, call.domain, call.priority, model, "/embeddings", {}, body))
    if answer.status != 200:
        # Not what it said, which may quote a text: any agent that searches may be told this.
        kind = Invalid if answer.status in TEXT_AT_FAULT else Unavailable
        raise kind(f"the embedding server answered {answer.status}; see [models.{model}]")
    try:
        data = json.decode(answer.body or b"", type=_Vectors).data
    except (DecodeError, UnicodeError, RecursionError):
        data = []
    vectors = {each.index: each.embedding for each in data if _usable(each.embedding)}
    if vectors.keys() != set(range(len(call.texts))):
        raise Unavailable(f"the embedding server gave no usable vectors; see [models.{model}]")
    return [vectors[n] for n in range(len(vectors))]


def _usable(vector: list[float]) -> bool:
    return 0 < len(vector) <= MAX_DIMENSIONS and math.isfinite(sum(vector))
