"""A vector as it is stored: a signed byte for each dimension, and the mark of its model."""

from array import array

from msgspec import DecodeError, Struct, json

from hkos.abi.pages import About
from hkos_fastpath.memory.calls import VECTOR


class _Stored(Struct, frozen=True, array_like=True):
    model: str
    vector: bytes


def quantised(vector: list[float]) -> bytes:
    """Only its direction matters, so its largest part is given the whole range."""
    largest = max(map(abs, vector)) or 1
    return array("b", [round(part / largest * 127) for part in vector]).tobytes()


def to_store(model: str, vector: bytes) -> bytes:
    return json.encode(_Stored(model, vector))


def stored(about: About, model: str) -> bytes | None:
    """Vectors of different models cannot be compared, so another's is as good as none."""
    try:
        kept = json.decode(about.kernel[VECTOR], type=_Stored)
    except (KeyError, DecodeError):
        return None
    return kept.vector if kept.model == model else None
