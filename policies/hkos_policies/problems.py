"""How a fault in the configuration is reported."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ConfigError(Exception):
    """Names where the fault is, and how to mend it."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` before any fault found inside."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def unknown(kind: str, name: str, known: Iterable[str]) -> ConfigError:
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0)
    hint = f"the nearest is {nearest[0]!r}" if nearest else "none is defined"
    return ConfigError(f"unknown {kind} {name!r}; {hint}")
