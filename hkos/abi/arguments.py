"""A tool's arguments, read the same way wherever they are judged."""

from typing import Any

from msgspec import DecodeError, json

from hkos.abi.errors import Invalid

MAX_ARGS_BYTES = 4 << 20
MAX_ARGS_VALUES = 100_000
MAX_DEPTH = 64


def parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_ARGS_BYTES:
        raise Invalid(f"arguments of {len(text)} bytes are past the limit of {MAX_ARGS_BYTES}")
    try:
        args = json.decode(text, type=dict[str, Any])
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise Invalid(f"arguments must be a JSON object: {error}") from None
    check_depth(args, MAX_ARGS_VALUES)
    return args


def canonical(args: bytes) -> bytes:
    """One spelling for one meaning, so that the tool gets exactly what was judged."""
    return json.encode(parse(args), order="sorted")


def check_depth(value: object, most_values: int = 1_000_000) -> None:
    """Evaluators and encoders recurse, and some do so outside Python's own guard."""
    level: list[Any] = [[value]]
    values = 0
    for _ in range(MAX_DEPTH + 1):
        if (values := values + sum(map(len, level))) > most_values:
            raise Invalid(f"a value holds more than the limit of {most_values} others")
        inside = (v for node in level for v in (node.values() if type(node) is dict else node))
        if not (level := [value for value in inside if type(value) in (dict, list)]):
            return
    raise Invalid(f"a value is nested past the limit of {MAX_DEPTH} levels")
