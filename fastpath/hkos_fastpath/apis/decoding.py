"""Reads JSON, and blames whoever wrote it: `Invalid` for a caller, `Unavailable` for a backend."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar, overload

from msgspec import DecodeError, Raw, ValidationError, convert, json

from hkos.abi.arguments import check_depth
from hkos.abi.errors import Invalid, Unavailable

T = TypeVar("T")
Json = dict[str, Any]

MALFORMED = (DecodeError, UnicodeError, RecursionError)
ANYTHING = json.Decoder()
OBJECT = json.Decoder(Json)


def from_caller(data: bytes | Raw, decoder: json.Decoder[T], where: str) -> T:
    try:
        return decoder.decode(data)
    except RecursionError:
        raise Invalid(f"`{where}` is nested too deeply") from None
    except MALFORMED as fault:
        raise Invalid(f"`{where}` is malformed: {fault}") from None


def from_backend(data: bytes, decoder: json.Decoder[T]) -> T:
    try:
        return decoder.decode(data)
    except MALFORMED as fault:
        raise garbled(fault) from None


def view(value: object, kind: type[T]) -> T:
    """The known fields of something that a backend sent, with their types checked."""
    try:
        return convert(value, kind)
    except ValidationError as fault:
        raise garbled(fault) from None


def garbled(fault: object) -> Unavailable:
    return Unavailable(f"the model server sent no chat completion, response or message: {fault}")


def deep(data: bytes | Raw, where: str) -> Any:
    """All of something that a caller sent, within the limit on nesting."""
    value = from_caller(data, ANYTHING, where)
    check_depth(value)
    return value


def as_object(text: str) -> Json | None:
    """A call's arguments, if they are an object. Models write nothing for an empty one."""
    try:
        return OBJECT.decode(text.strip() or "{}")
    except MALFORMED:
        return None


def dumps(value: object) -> str:
    return json.encode(value).decode()


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Fields:
    """An object being translated. Each field is taken, or is a hint, or is refused by `close`."""

    def __init__(self, value: object, where: str = "") -> None:
        if not isinstance(value, dict):
            raise Invalid(f"`{where}` must be an object")
        self._left: Json = {name: v for name, v in value.items() if v is not None}
        self._prefix = f"{where}." if where else ""

    def __contains__(self, name: str) -> bool:
        return name in self._left

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: type[T], default: T) -> T: ...
    def take(self, name: str, kind: type[T], default: T | None = None) -> T | None:
        return self.need(name, kind) if name in self._left else default

    def need(self, name: str, kind: type[T]) -> T:
        value = self._left.pop(name, None)
        try:
            return value if type(value) is kind else convert(value, kind)
        except ValidationError as fault:
            raise Invalid(f"`{self._prefix}{name}` is malformed: {fault}") from None

    def text(self, name: str) -> str | None:
        """Takes a field that has several forms, only if it is a string."""
        return self.need(name, str) if isinstance(self._left.get(name), str) else None

    def inside(self, name: str) -> "Fields":
        return Fields(self._left.pop(name, {}), self._prefix + name)

    def each(self, name: str) -> list["Fields"]:
        values: list[object] = self.take(name, list, [])
        return [Fields(value, f"{self._prefix}{name}[{n}]") for n, value in enumerate(values)]

    def close(self, *hints: str, unless: Mapping[str, Collection[object]] | None = None) -> None:
        """`unless` gives the values at which a field asks for nothing."""
        for name, value in self._left.items():
            if name not in hints and value != [] and value not in (unless or {}).get(name, ()):
                raise self.refuse(name)

    def refuse(self, name: str, value: str = "") -> Invalid:
        return untranslatable(self._prefix + name, value)


def untranslatable(name: str, value: str = "") -> Invalid:
    what = f'`{name[:200]}` of "{value[:80]}"' if value else f"`{name[:200]}`"
    return Invalid(
        f"{what} cannot be translated for this model's backend; "
        "leave it out, or use a model whose backend speaks the same API"
    )
