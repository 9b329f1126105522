"""Exact and range addresses: `goal`, `notes/*` and `turn/3..9`."""

import re
from collections.abc import Collection, Iterable

from hkos.abi.errors import Invalid

_RANGE = re.compile(r"(.*?)(?<![0-9])([0-9]+)\.\.([0-9]+)", re.DOTALL)
_BARRED = re.compile(r"[*\x00-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[0-9]+")


def check_name(name: str) -> None:
    if _BARRED.search(name) or _RANGE.fullmatch(name):
        raise Invalid("a page's name may not hold * or a control character, or end like 3..9")


def resolve(addresses: Iterable[str], names: Collection[str]) -> list[str]:
    """A range may cover nothing, but an exact name must be there."""
    return list(dict.fromkeys(name for each in addresses for name in _covered(each, names)))


def _covered(address: str, names: Collection[str]) -> list[str]:
    if address in names:
        return [address]
    if address.endswith("*"):
        return [name for name in names if name.startswith(address[:-1])]
    if not (span := _RANGE.fullmatch(address)):
        raise Invalid(f"the page {address!r} is not in this context; map it first")
    stem, first, last = span[1], int(span[2]), int(span[3])
    numbered = (
        (int(number[0]), name)
        for name in names
        if name.startswith(stem) and (number := _NUMBER.fullmatch(name, len(stem)))
    )
    return [name for number, name in sorted(numbered) if first <= number <= last]
