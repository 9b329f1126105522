"""Carries a backend's signed or encrypted reasoning through a client of another API.

A seal holds the backend's own blocks, whole, and names the API that made them. The client keeps it
wherever its API keeps a signature. The kernel stores nothing.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct, json

from hkos.abi.errors import Invalid
from hkos_fastpath.apis.decoding import MALFORMED

T = TypeVar("T")

MARK = "hkos~"
"""Begins each seal. Alone, it signs reasoning that came with no signature."""
_MARK = MARK.encode()


def seal(api: str, blocks: Sequence[Struct]) -> str:
    return f"{MARK}{api}~{urlsafe_b64encode(json.encode(blocks)).decode()}" if blocks else ""


def unseal(api: str, sealed: str, decoder: json.Decoder[list[T]]) -> list[T]:
    """Nothing, if another API made it. Anyone can write a seal, so `decoder` must be narrow."""
    head = f"{MARK}{api}~"
    try:
        return (
            decoder.decode(urlsafe_b64decode(sealed[len(head) :]))
            if sealed.startswith(head)
            else []
        )
    except (ValueError, *MALFORMED):
        raise Invalid("the signature of some reasoning in the history is damaged") from None


def is_ours(signature: object) -> bool:
    return isinstance(signature, str) and signature.startswith(MARK)


def may_hold_one(body: bytes) -> bool:
    # Looking for one rare byte is many times faster than looking for five.
    return 0x7E in body and _MARK in body
