"""Paging in Messages."""

from collections.abc import Iterator
from typing import Any

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis import turns
from hkos_fastpath.apis.contract import Judge, Request
from hkos_fastpath.apis.decoding import Json, as_object, dumps
from hkos_fastpath.apis.messages import relaying
from hkos_fastpath.apis.messages.draft import Part
from hkos_fastpath.apis.paging.dialect import (
    Content,
    Dialect,
    Output,
    Told,
    inserted,
    objects,
    said,
)
from hkos_fastpath.apis.paging.splice import BlockSplice, summed
from hkos_fastpath.apis.verdicts import qualified
from hkos_fastpath.context.trimming import Said

_THINKING = ("thinking", "redacted_thinking")


class Messages(Dialect):
    def read(self, item: Json) -> Iterator[Said | ToolCall | Output]:
        for n, block in enumerate(_blocks(item)):
            if block.get("type") == "tool_result":
                failed = bool(block.get("is_error"))
                yield Output(str(block.get("tool_use_id")), block.get("content"), failed, n)
            elif call := self.call(block):
                yield call
            else:
                yield from said(item.get("role"), [block])

    def with_content(self, item: Json, output: Output, content: Content) -> Json:
        blocks = _blocks(item)
        blocks[output.block] = blocks[output.block] | {"content": content}
        return item | {"content": blocks}

    def turn(self, reply: Json) -> list[Json]:
        # The API sends a block of text that is blank, and will not take it back.
        blocks = [b for b in reply["content"] if b["type"] != "text" or b.get("text", "").strip()]
        return [{"role": "assistant", "content": blocks}]

    def pieces(self, turn: list[Json]) -> list[Json]:
        return _blocks(turn[-1])

    def with_pieces(self, turn: list[Json], pieces: list[Json]) -> list[Json]:
        return [*turn[:-1], turn[-1] | {"content": pieces}]

    def call(self, piece: Json) -> ToolCall | None:
        if piece.get("type") != "tool_use":
            return None
        name = qualified(str(piece.get("toolset_name") or ""), str(piece.get("name")))
        return ToolCall(str(piece.get("id")), name, dumps(piece.get("input")))

    def without(self, turn: list[Json], told: Told) -> list[Json]:
        blocks = _blocks(turn[0])
        for mark in told:
            if blocks and _mark(blocks[0]) == mark:
                del blocks[0]
        return [turn[0] | {"content": blocks}, *turn[1:]] if blocks else turn[1:]

    def calling(self, id: str, name: str, arguments: Json) -> list[Json]:
        call = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        return [{"role": "assistant", "content": [call]}]

    def answer(self, id: str, content: Content, *, failed: bool) -> Json:
        block = {"type": "tool_result", "tool_use_id": id, "content": content}
        return block | {"is_error": True} if failed else block

    def with_answer(self, after: list[Json], n: int, answer: Json) -> list[Json]:
        if not after or after[0].get("role") != "user":
            return [{"role": "user", "content": [answer]}, *after]
        blocks = _blocks(after[0])
        results = [block.get("type") == "tool_result" for block in blocks]
        return [after[0] | {"content": inserted(blocks, n, answer, results)}, *after[1:]]

    def spec(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def opened(self, choice: Any, tools: list[Json], spec: Json) -> Json:
        match choice:
            case {"type": "none"}:
                return {"tools": [spec], "tool_choice": {"type": "auto"}}
            case {"type": "tool", "name": name, **others}:
                if named := [tool for tool in tools if tool.get("name") == name]:
                    return {"tools": [*named, spec], "tool_choice": {"type": "any"} | others}
        return {}

    def no_call(self) -> object:
        return {"type": "none"}

    def signature(self, item: Json) -> str:
        return "".join(_mark(block)[1] for block in _blocks(item) if block.get("type") in _THINKING)

    def unsigned(self, item: Json) -> list[Json]:
        blocks = [block for block in _blocks(item) if block.get("type") not in _THINKING]
        return [item | {"content": blocks}] if blocks else []


def _blocks(message: Json) -> list[Json]:
    content = message.get("content")
    return [turns.text(content)] if isinstance(content, str) else objects(content)


def _mark(block: Json) -> tuple[str, str]:
    known_by = (block.get(field) for field in ("signature", "data", "id", "tool_use_id", "text"))
    return str(block.get("type")), str(next(filter(None, known_by), "")).strip()


class _Round(relaying.Relay):
    """A page-in that is not JSON is the kernel's to answer, so it is not refused to the agent."""

    def __init__(self, request: Request, judge: Judge, tool: str) -> None:
        super().__init__(request, judge)
        self._tool = tool

    async def _release(self, part: Part) -> list[Json]:
        call = part.call()
        if call.name == self._tool and as_object(call.arguments) is None:
            # The API takes back only an object.
            part = Part(part.block | {"input": {"INVALID_JSON": call.arguments}})
        return await super()._release(part)


class MessagesSplice(BlockSplice):
    """A model that thinks only once in a turn does so in the first round. The API wants a turn with
    calls to begin with thinking, so a last round that has none borrows the latest there was."""

    dialect = Messages()
    BLOCKS, INDEX = "content", "index"
    _mark = staticmethod(_mark)
    _thought: tuple[Json, ...] = ()

    def _relay(self, request: Request, judge: Judge) -> _Round:
        return _Round(request, judge, self._tool)

    def _take(self, event: Json) -> list[Json]:
        match event:
            case {"type": "message_start"}:
                return [event] if self._rounds == 1 else []
            case {"index": _}:
                return self._of_block(event, event.get("content_block"))
            case {"type": "message_delta", "delta": {"stop_reason": str()}}:
                usage = summed(self._spent, self._end_round().get("usage") or {})
                if self.over:
                    return [*self._flush(), event | {"usage": usage} if self._spent else event]
                self._held = [h for h in self._held if self._is_reasoning(self._opened[h[0]])]
        return [event] if self.over or not event["type"].startswith("message_") else []

    def _told(self, reply: Json) -> Told:
        if self._asked.stream:
            return super()._told(reply)
        self._thought = tuple(filter(self._is_reasoning, reply["content"])) or self._thought
        return list(map(_mark, self._borrowed(reply)))

    def _merged(self, reply: Json) -> Json:
        blocks = [block for block in reply["content"] if not self._is_page_in(block)]
        return reply | {"content": [*self._borrowed(reply), *blocks]}

    def _borrowed(self, reply: Json) -> tuple[Json, ...]:
        return () if any(map(self._is_reasoning, reply["content"])) else self._thought

    def _is_reasoning(self, block: Json) -> bool:
        return block.get("type") in _THINKING

    def _is_structured(self) -> bool:
        return bool(self._field("output_config", "format") or self._field("output_format"))
