"""Which part of which namespaces a search may look at."""

import re

from hkos.abi.errors import Invalid
from hkos.abi.policy import covers

_NAMESPACE = re.compile(r"~[^/]*/|[^~/][^/]*/[^/]+/")


def namespace_of(key: str) -> str:
    """`~ROOT/`, or `DOMAIN/AGENT/`. Empty if the key is too short to have one."""
    return found[0] if (found := _NAMESPACE.match(key)) else ""


def areas(within: list[str], readable: list[str]) -> dict[str, tuple[str, ...]]:
    """For each namespace, the patterns that cover what may be read of it.

    Callers with the same patterns share an index. Others do not, so that what a caller may not
    read has no bearing on its scores.
    """
    found: dict[str, tuple[str, ...]] = {}
    for namespace in dict.fromkeys(map(namespace_of, within)):
        if not namespace:
            raise Invalid("a search must be within a namespace")
        if any(pattern.endswith("*") and covers(pattern, namespace) for pattern in readable):
            found[namespace] = (f"{namespace}*",)
        elif inside := {pattern for pattern in readable if pattern.startswith(namespace)}:
            found[namespace] = tuple(sorted(inside))
    return found
