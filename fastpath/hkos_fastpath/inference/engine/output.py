"""What a model may write in reply to a prompt, and how that is read. It does no I/O."""

import codecs
import secrets
from typing import Literal

from msgspec import Raw, Struct, json

from hkos.abi.chat import Function, Prompt, Reply, ToolCall, Usage
from hkos.abi.errors import Invalid
from hkos_fastpath.inference.engine import schemas
from hkos_fastpath.inference.engine.ebnf import Grammar, literal
from hkos_fastpath.inference.engine.transcript import CALL_OPEN, call_head

MAX_STOPS = 64
MAX_STOP_CHARS = 256
PROSE = r"[^<\x00-\x20] [^\x00]*"
"""Anything that does not begin as a call does, so the first character tells them apart."""


def opening(prompt: Prompt) -> str:
    """The start of the reply, where there is no choice. Reading it is far cheaper than writing."""
    match prompt.tool_choice, _callable(prompt):
        case "auto" | "none", _:
            return ""
        case _, [only]:
            return call_head(only.name)
    return f'{CALL_OPEN}{{"name":'


def grammar(prompt: Prompt) -> str | None:
    """The grammar of what follows the opening, unless anything may."""
    if not prompt.tools and prompt.schema is None:
        return None
    rules, given, options = Grammar(), opening(prompt), []
    for tool in _callable(prompt):
        parameters = {**(tool.parameters or {"properties": {}}), "type": "object"}
        arguments = schemas.translate(parameters, rules, f'the parameters of "{tool.name[:80]}"')
        head = literal(call_head(tool.name).removeprefix(given) + " ")
        options.append(f'{head} {arguments} "}}"')
    if not given:
        schema = prompt.schema
        options.append(PROSE if schema is None else schemas.translate(schema, rules, "the schema"))
    return rules.text(rules.either(options))


def _callable(prompt: Prompt) -> list[Function]:
    choice = prompt.tool_choice
    tools = [tool.function for tool in prompt.tools]
    if choice in ("auto", "none"):
        return tools if choice == "auto" else []
    if chosen := [tool for tool in tools if choice in ("required", tool.name)]:
        return chosen
    raise Invalid(f'tool_choice is "{choice[:80]}", but `tools` has no such tool')


class _Written(Struct, frozen=True):
    name: str
    arguments: Raw


class Reader:
    """Turns the bytes of each token into text for the agent, and at last into a reply."""

    def __init__(self, prompt: Prompt) -> None:
        if len(prompt.stop) > MAX_STOPS or any(len(s) > MAX_STOP_CHARS for s in prompt.stop):
            raise Invalid(f"`stop` is limited to {MAX_STOPS} texts of {MAX_STOP_CHARS} characters")
        self.stopped = False
        self._stops = prompt.stop
        self._may_call = bool(_callable(prompt))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = opening(prompt)
        self._released = 0

    def feed(self, token: bytes) -> str:
        """The text that is now certain: whole characters, and none that may begin a stop."""
        self._text += self._decoder.decode(token)
        if self._is_call:
            return ""
        held = self._text[self._released :]
        if found := [at for stop in self._stops if (at := held.find(stop)) >= 0]:
            self._text, self.stopped = self._text[: self._released + min(found)], True
            return self.flush()
        doubtful = (at for at in range(len(held)) for s in self._stops if s.startswith(held[at:]))
        certain = held[: next(doubtful, len(held))]
        self._released += len(certain)
        return certain

    def flush(self) -> str:
        """The text that was held back, once no more is coming."""
        held, self._released = self._text[self._released :], len(self._text)
        return "" if self._is_call else held

    def reply(self, usage: Usage, *, cut_off: bool) -> Reply:
        stop: Literal["end", "length"] = "length" if cut_off and not self.stopped else "end"
        if not self._is_call:
            return Reply(self._text, [], stop, usage)
        if cut_off:
            return Reply("", [], "length", usage)
        written = json.decode(self._text.removeprefix(CALL_OPEN), type=_Written)
        arguments = bytes(written.arguments).decode()
        call = ToolCall(f"call_{secrets.token_hex(8)}", written.name, arguments)
        return Reply("", [call], "tools", usage)

    @property
    def _is_call(self) -> bool:
        return self._may_call and self._text.startswith("<")
