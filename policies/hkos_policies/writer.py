"""Writes TOML. It is all printable ASCII, so no name or comment can break out, or hide."""

import re
from typing import Any

_ESCAPED = re.compile(r'["\\]|[^ -~]')


def table(path: tuple[str, ...], keys: dict[str, Any], comments: list[str]) -> str:
    header = [f"[{'.'.join(map(_key, path))}]"] if path else []
    remarks = [f"# {_printable(comment)}" for comment in comments]
    return "\n".join([*header, *remarks, *(_pair(*pair) for pair in keys.items())])


def _printable(text: str) -> str:
    return re.sub(r"[^ -~]", _escape, text)


def _pair(key: str, value: object) -> str:
    return f"{_key(key)} = {_value(value)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: object) -> str:
    match value:
        case str():
            return f'"{_ESCAPED.sub(_escape, value)}"'
        case list():
            return f"[{', '.join(map(_value, value))}]"
        case dict():
            return f"{{ {', '.join(_pair(*pair) for pair in value.items())} }}"
        case bool():
            return str(value).lower()
    return str(value)


def _escape(found: re.Match[str]) -> str:
    if (character := found[0]) in '"\\':
        return f"\\{character}"
    return f"\\u{code:04x}" if (code := ord(character)) < 1 << 16 else f"\\U{code:08x}"
