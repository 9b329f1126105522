"""Grammars for the numbers in a range."""

from collections.abc import Iterator

Digits = list[tuple[int, int]]
"""A run of places, each with its lowest and highest digit."""


def between(low: int, high: int, places: int) -> Iterator[str]:
    """Alternatives that spell `low` to `high`, which are in units of the last decimal place."""
    for sign, least, most in [("", max(low, 0), high), ('"-" ', max(-high, 1), -low)]:
        for width in range(places + 1, max(len(str(most)), places + 1) + 1):
            first = max(least, 10 ** (width - 1) if width > places + 1 else 0)
            last = min(most, 10**width - 1)
            if first <= last:
                for digits in _runs(first, last, width):
                    yield sign + _spell(digits[: width - places], digits[width - places :])


def _runs(first: int, last: int, width: int) -> Iterator[Digits]:
    if width == 0:
        yield []
        return
    unit = 10 ** (width - 1)
    whole_from, whole_to = -(-first // unit), (last + 1) // unit - 1
    if whole_from <= whole_to:
        yield [(whole_from, whole_to)] + [(0, 9)] * (width - 1)
    for digit in sorted({first // unit, last // unit}):
        if not whole_from <= digit <= whole_to:
            base = digit * unit
            for rest in _runs(max(first - base, 0), min(last - base, unit - 1), width - 1):
                yield [(digit, digit), *rest]


def _spell(whole: Digits, fraction: Digits) -> str:
    # The number may end wherever all the places after it could be zero.
    tail, optional = "", True
    for at, (low, high) in reversed(list(enumerate(fraction))):
        optional &= low == 0
        tail = ('"." ' if at == 0 else "") + f"[{low}-{high}] {tail}"
        tail = f"({tail})?" if optional else tail
    return " ".join([*(f"[{low}-{high}]" for low, high in whole), tail])
