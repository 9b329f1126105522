"""A Responses request's tools, as the plain functions that other APIs know."""

from msgspec import Struct

from hkos.abi.errors import Invalid
from hkos_fastpath.apis import openai_style, turns
from hkos_fastpath.apis.decoding import Fields, Json
from hkos_fastpath.apis.verdicts import qualified

_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Offered(Struct, frozen=True):
    """A function, and the tool that it stands for."""

    function: Json
    name: str
    namespace: str | None
    custom: bool


def offered(listed: list[Fields]) -> dict[str, Offered]:
    """By the name of the function."""
    found: dict[str, Offered] = {}
    for tool in listed:
        kind = tool.need("type", str)
        if kind == "namespace":
            namespace, about = tool.need("name", str), tool.take("description", str)
            preface = f"{about}\n\n" if about else ""
            members = [
                _read(t, t.need("type", str), namespace, preface) for t in tool.each("tools")
            ]
            tool.close()
        else:
            members = [_read(tool, kind, None, "")]
        for member in members:
            name = qualified(member.namespace, member.name)
            if found.setdefault(name, member) != member:
                raise Invalid(f'`tools` has two that would both be named "{name[:200]}"')
    return found


def _read(tool: Fields, kind: str, namespace: str | None, preface: str) -> Offered:
    if kind not in ("function", "custom"):
        raise tool.refuse("type", kind)
    name = tool.need("name", str)
    if kind == "function":
        function = openai_style.read_function(tool, qualified(namespace, name), preface)
        return Offered(function, name, namespace, custom=False)
    about, format = preface + tool.take("description", str, ""), tool.inside("format")
    if grammar := format.take("definition", str):
        about += f"\n\n`input` must match this {format.need('syntax', str)} grammar:\n{grammar}"
    format.close("type")
    tool.close("defer_loading")
    function = turns.tool(qualified(namespace, name), about, _ONE_TEXT, None)
    return Offered(function, name, namespace, custom=True)
