"""Paging in Responses."""

from collections.abc import Iterator
from typing import Any

from msgspec import json

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis.decoding import Json, dumps
from hkos_fastpath.apis.paging.dialect import Content, Dialect, Output, Told, said, text_of
from hkos_fastpath.apis.paging.splice import BlockSplice, summed
from hkos_fastpath.apis.responses import events
from hkos_fastpath.apis.verdicts import qualified
from hkos_fastpath.context.trimming import Said

_ARGUMENTS = ("arguments", "input", "action", "operation")


class Responses(Dialect):
    TEXT = "input_text"
    CALL_ID = "call_id"

    def read(self, item: Json) -> Iterator[Said | ToolCall | Output]:
        if str(item.get("type")).endswith("_call_output"):
            id = str(item.get("call_id") or item.get("id"))
            # An empty list has no parts to show that text may not stand for it.
            yield Output(id, item.get("output") or None, item.get("status") == "failed")
        elif call := self.call(item):
            yield call
        elif "role" in item:
            yield from said(item["role"], item.get("content"))

    def with_content(self, item: Json, output: Output, content: Content) -> Json:
        return item | {"output": content}

    def by_model(self, item: Json) -> bool:
        kind = str(item.get("type"))
        return super().by_model(item) or kind == "reasoning" or kind.endswith("_call")

    def turn(self, reply: Json) -> list[Json]:
        output: list[Json] = reply["output"]
        if reply.get("store") is not False:
            return output
        # With nothing stored, a server looks up reasoning that has no content, and finds none.
        lost = [i for i in output if i["type"] == "reasoning" and not _carries_itself(i)]
        if not lost:
            return output
        return [{k: v for k, v in i.items() if k != "id"} for i in output if i not in lost]

    def pieces(self, turn: list[Json]) -> list[Json]:
        return turn

    def with_pieces(self, turn: list[Json], pieces: list[Json]) -> list[Json]:
        return pieces

    def call(self, piece: Json) -> ToolCall | None:
        kind = str(piece.get("type"))
        if not (kind.endswith("_call") and "call_id" in piece):
            return None
        name = str(piece.get("name") or kind.removesuffix("_call"))
        given = next((piece[field] for field in _ARGUMENTS if field in piece), "")
        return ToolCall(
            str(piece["call_id"]),
            qualified(str(piece.get("namespace") or ""), name),
            given if isinstance(given, str) else dumps(given),
        )

    def without(self, turn: list[Json], told: Told) -> list[Json]:
        for mark in told:
            if turn and _mark(turn[0]) == mark:
                turn = turn[1:]
        return turn

    def calling(self, id: str, name: str, arguments: Json) -> list[Json]:
        return [
            {"type": "function_call", "call_id": id, "name": name, "arguments": dumps(arguments)}
        ]

    def answer(self, id: str, content: Content, *, failed: bool) -> Json:
        return {"type": "function_call_output", "call_id": id, "output": content}

    def spec(self, name: str, description: str, parameters: Json) -> Json:
        about = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", **about, "strict": False}

    def opened(self, choice: Any, tools: list[Json], spec: Json) -> Json:
        match choice:
            case "none":
                return {"tools": [spec], "tool_choice": "auto"}
            case {"type": "allowed_tools", "tools": list(listed)}:
                ours = {"type": "function", "name": spec["name"]}
                return {"tool_choice": choice | {"tools": [*listed, ours]}}
            case {"type": "function" | "custom", "name": name}:
                if named := [tool for tool in tools if tool.get("name") == name]:
                    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
                    return {"tools": [*named, spec]} | one_call
        return {}

    def no_call(self) -> object:
        return "none"


def _carries_itself(reasoning: Json) -> bool:
    return bool(reasoning.get("encrypted_content") or reasoning.get("content"))


def _mark(block: Json) -> tuple[str, str]:
    kind = str(block.get("type") or "message")
    return kind, text_of(block.get("content")) if kind == "message" else str(block.get("id"))


class ResponsesSplice(BlockSplice):
    dialect = Responses()
    BLOCKS, INDEX = "output", "output_index"
    _mark = staticmethod(_mark)
    _first: Json | None = None

    def _take(self, event: Json) -> list[Json]:
        if (response := event.get("response")) is None:
            return self._of_block(event, event.get("item")) if self.INDEX in event else [event]
        self._first = self._first or {k: response[k] for k in ("id", "created_at") if k in response}
        response = self._as_asked(response) | self._first
        if event["type"] not in events.TERMINAL:
            return [event | {"response": response}] if self._rounds == 1 else []
        self._end_round()
        if not self.over:
            self._held.clear()
            return []
        out = self._flush()
        response["output"] = [self._whole[key] for key in self._numbers]
        if self._spent:
            response["usage"] = summed(self._spent, response.get("usage") or {})
        return [*out, event | {"response": response}]

    def _merged(self, reply: Json) -> Json:
        output = [item for item in reply["output"] if not self._is_page_in(item)]
        return self._as_asked(reply) | {"output": output}

    def _as_asked(self, response: Json) -> Json:
        """A response repeats the tools that it was offered."""
        asked = {
            "tools": json.decode(self._asked.tools or b"[]"),
            "tool_choice": self._field("tool_choice") or "auto",
            "parallel_tool_calls": self._field("parallel_tool_calls") is not False,
        }
        return response | {name: value for name, value in asked.items() if name in response}

    def _is_reasoning(self, block: Json) -> bool:
        return block.get("type") == "reasoning"

    def _is_structured(self) -> bool:
        return self._field("text", "format", "type") not in (None, "text")
