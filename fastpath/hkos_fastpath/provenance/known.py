"""A tool's `known` patterns: globs whose wildcards stay inside one address."""

import re
from fnmatch import fnmatchcase

from hkos_fastpath.provenance.words import folded

_LIST = r"""\s\x00-\x1f,;@<>"'`|$(){}\\"""
_IN_HEAD, _IN_PATH = re.compile(f"([{_LIST}:/#%&])"), re.compile(f"([{_LIST}]|://)")
_PATH = re.compile(r"(?<![:/])/|^/")
_CLIMB = re.compile(r"(?:^|/|%2f|%5c)(?:\.|%2e){2}(?:$|[/?#%])", re.IGNORECASE)


def matches(pattern: str, value: str) -> bool:
    """A separator in the value must be in the pattern too, so no wildcard can hide a second
    address or another host. In a path, a wildcard may go down but not up."""
    if pattern == value:
        return True
    globs, parts = _parts(pattern), _parts(value)
    if len(globs) != len(parts) or _CLIMB.search(value):
        return False
    if re.search("[?!]", _PATH.split(value, maxsplit=1)[0]):
        return False  # These end a host and route mail, but in a pattern they are glob syntax.
    return parts[1::2] == globs[1::2] and all(map(fnmatchcase, parts[::2], globs[::2]))


def _parts(text: str) -> list[str]:
    """Pieces, with the separators between them."""
    head, *path = _PATH.split(folded(text), maxsplit=1)
    return _IN_HEAD.split(head) + (["/", *_IN_PATH.split(path[0])] if path else [])
