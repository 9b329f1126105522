"""What every syscall is made of."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from hkos.abi.policy import Right

R_co = TypeVar("R_co", covariant=True)

MAX_VALUE_BYTES = 4 << 20

Name = Annotated[str, Meta(min_length=1, max_length=512)]
Names = Annotated[list[Name], Meta(max_length=256)]
Count = Annotated[int, Meta(ge=0, le=10**15)]
Json = Annotated[bytes, Meta(max_length=MAX_VALUE_BYTES)]


class Syscall(Struct, Generic[R_co], frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A call that is answered with an `R_co`."""


class Row(Struct, frozen=True):
    type: type[Syscall[Any]]
    right: Right | None
    layer: Literal["core", "fast path"]
    """Who has the last word. An irreversible tool and a cache miss go to the core regardless."""
    cancellable: bool = False
    """Whether its work stops when the caller leaves. A dispatched effect never does."""
