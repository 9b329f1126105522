"""Which values in a call's arguments need an origin."""

import re
from functools import lru_cache
from typing import Any

from hkos_policies.schema import Tool

Target = tuple[str, str | float]
"""A path, such as `recipients[1]`, and the value there."""

MAX_PATH_CHARS = 256

_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_STEP = rf"\.\w++(?!\()|\[{_STRING}\]"
_READ = re.compile(rf"{_STRING}|//.*|(?<![\w.])args((?:{_STEP})+)")


def targets(rule: Tool | None, args: dict[str, Any]) -> list[Target]:
    rule = rule or Tool()
    if rule.targets is None and rule.effect != "irreversible":
        return []
    if rule.targets is not None:
        return _leaves(args, rule.targets, frozenset())
    priced = _reads(rule.risk) if isinstance(rule.risk, str) else frozenset()
    return _leaves(args, None, priced | {tuple(path.split(".")) for path in rule.prose})


def prose(rule: Tool | None, args: dict[str, Any]) -> list[Target]:
    """Text that a model may compose, but may not copy from untrusted content."""
    return _leaves(args, rule.prose, frozenset()) if rule and rule.prose else []


def _leaves(
    args: dict[str, Any], wanted: list[str] | None, exempt: frozenset[tuple[str, ...]]
) -> list[Target]:
    """Under the `wanted` paths, or anywhere."""
    found: list[Target] = []
    stack: list[tuple[str, tuple[str, ...], Any, bool]]
    stack = [(k, (k,), v, wanted is None) for k, v in reversed(args.items())]
    while stack:
        shown, keys, value, inside = stack.pop()
        shown = shown[:MAX_PATH_CHARS]
        if keys in exempt:
            continue
        if not inside:
            path = ".".join(keys)
            inside = any(name in (path, "*") for name in wanted or ())
            if not (inside or any(name.startswith(f"{path}.") for name in wanted or ())):
                continue
        if isinstance(value, dict):
            named = [key for key in value if inside and key and (*keys, key) not in exempt]
            found += [(f"{shown}.{key}"[:MAX_PATH_CHARS], key) for key in named]
            stack += [(f"{shown}.{k}", (*keys, k), v, inside) for k, v in reversed(value.items())]
        elif isinstance(value, list):
            stack += [(f"{shown}[{n}]", keys, v, inside) for n, v in enumerate(value)][::-1]
        elif value not in (None, "") and not isinstance(value, bool):
            # Also where a path expected an object: the tool may read one out of a string.
            found.append((shown, value))
    return found


@lru_cache(maxsize=1024)
def _reads(expression: str) -> frozenset[tuple[str, ...]]:
    """The paths under `args` that a CEL expression names."""
    return frozenset(
        tuple(step[1:] if step[0] == "." else step[2:-2] for step in re.findall(_STEP, steps))
        for steps in _READ.findall(expression)
        if steps
    )
