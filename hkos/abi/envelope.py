"""The wrapping of every request and answer, on every socket."""

from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from msgspec import DecodeError, Raw, Struct, msgpack

from hkos.abi.errors import Invalid


class Envelope(Struct, frozen=True, array_like=True):
    id: int
    kind: str
    """The name of a call, or `ok`, `error`, `part` or `cancel` for the call with this id."""
    body: Raw
    task: str = ""


def wrap(id: int, kind: str, body: object, task: str = "") -> Envelope:
    return Envelope(id, kind, Raw(msgpack.encode(body)), task)


def unwrap(envelope: Envelope, allowed: Mapping[str, type[Any]]) -> Any:
    """The call inside, if it is well formed and of a kind that this peer may send."""
    if envelope.kind not in allowed:
        raise Invalid(f"{envelope.kind[:64]!r} is not a call that may be made here")
    try:
        return msgpack.decode(envelope.body, type=allowed[envelope.kind])
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"malformed {envelope.kind}: {str(error)[:300]}") from None


@cache
def answer_type(call: Any) -> Any:
    """The type that a call's class was declared to answer with."""
    return get_args(call.__orig_bases__[0])[0]
