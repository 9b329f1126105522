"""Paging in Chat Completions, whose messages are also those of the internal form."""

from collections.abc import Iterator
from typing import Any

from hkos.abi.chat import ToolCall
from hkos_fastpath.apis import turns
from hkos_fastpath.apis.contract import Api, Relay, Request
from hkos_fastpath.apis.decoding import Json, dumps
from hkos_fastpath.apis.paging.dialect import Content, Dialect, Output, Told, objects, said
from hkos_fastpath.apis.paging.splice import Keep, Splice, summed
from hkos_fastpath.context.trimming import Said

BETWEEN_ROUNDS = "\n\n"
_STREAMED = ("content", "reasoning_content", "reasoning")


class Chat(Dialect):
    def read(self, item: Json) -> Iterator[Said | ToolCall | Output]:
        if item.get("role") == "tool":
            failed = bool(item.get("is_error"))
            yield Output(str(item.get("tool_call_id")), item.get("content"), failed)
        else:
            yield from said(item.get("role"), item.get("content"))
            yield from self.calls([item])

    def with_content(self, item: Json, output: Output, content: Content) -> Json:
        return item | {"content": content}

    def turn(self, reply: Json) -> list[Json]:
        message = reply["choices"][0]["message"]
        kept = {name: value for name, value in message.items() if value not in (None, [])}
        return [{"role": "assistant", "content": None} | kept]

    def pieces(self, turn: list[Json]) -> list[Json]:
        return objects(turn[-1].get("tool_calls"))

    def with_pieces(self, turn: list[Json], pieces: list[Json]) -> list[Json]:
        return [*turn[:-1], turn[-1] | {"tool_calls": pieces}]

    def call(self, piece: Json) -> ToolCall | None:
        body = _body(piece)
        arguments = body.get("arguments") or body.get("input") or ""
        return ToolCall(str(piece.get("id")), str(body.get("name")), str(arguments))

    def without(self, turn: list[Json], told: Told) -> list[Json]:
        first = dict(turn[0])
        for field, text in told:
            if isinstance(first.get(field), str) and first[field].startswith(text):
                first[field] = first[field].removeprefix(text)
                if not (first[field] or field == "content"):
                    del first[field]
        return [first, *turn[1:]]

    def calling(self, id: str, name: str, arguments: Json) -> list[Json]:
        call = {
            "id": id,
            "type": "function",
            "function": {"name": name, "arguments": dumps(arguments)},
        }
        return [{"role": "assistant", "content": None, "tool_calls": [call]}]

    def answer(self, id: str, content: Content, *, failed: bool) -> Json:
        return {"role": "tool", "tool_call_id": id, "content": content}

    def spec(self, name: str, description: str, parameters: Json) -> Json:
        return turns.tool(name, description, parameters, None)

    def opened(self, choice: Any, tools: list[Json], spec: Json) -> Json:
        match choice:
            case "none":
                return {"tools": [spec], "tool_choice": "auto"}
            case {"allowed_tools": {"tools": list(listed)} as allowed}:
                ours = {"type": "function", "function": {"name": _body(spec)["name"]}}
                more = allowed | {"tools": [*listed, ours]}
                return {"tool_choice": choice | {"allowed_tools": more}}
            case {"function": {"name": name}} | {"custom": {"name": name}}:
                if named := [tool for tool in tools if _body(tool).get("name") == name]:
                    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
                    return {"tools": [*named, spec]} | one_call
        return {}

    def no_call(self) -> object:
        return "none"

    def signature(self, item: Json) -> str:
        return str(item.get("reasoning_seal") or "")

    def unsigned(self, item: Json) -> list[Json]:
        return [{name: value for name, value in item.items() if name != "reasoning_seal"}]


def _body(holder: Json) -> Json:
    return next(iter(objects([holder.get("function"), holder.get("custom")])), {})


class ChatSplice(Splice):
    dialect = Chat()

    def __init__(self, api: Api, asked: Request, agents: Relay, tool: str, keep: Keep) -> None:
        super().__init__(api, asked, agents, tool, keep)
        self._structured = self._field("response_format", "type") not in (None, "text")
        self._id: Json | None = None
        self._held: list[Json] = []
        self._earlier = dict.fromkeys(_STREAMED, "")
        self._sent: dict[str, list[str]] = {field: [] for field in _STREAMED}
        self._thinks_in = "reasoning_content"
        self._has_role = False

    def _take(self, event: Json) -> list[Json]:
        for choice in event.get("choices") or ():
            if (choice.get("delta") or {}).get("reasoning"):
                self._thinks_in = "reasoning"
            if choice.get("finish_reason"):
                self._end_round()
                self._leave_out_page_ins(choice)
        if event.get("usage"):
            event["usage"] = summed(self._spent, event["usage"]) if self.over else None
        self._held.append(event)
        if self._wary and self._structured and not self.over:
            self._held = [] if self._ended else self._held
            return []
        held, self._held = self._held, []
        return [self._continuing(e) for e in held if e.get("choices") or e.get("usage")]

    def _leave_out_page_ins(self, choice: Json) -> None:
        delta = choice.get("delta") or {}
        if calls := [c for c in delta.pop("tool_calls", None) or () if not self._is_page_in(c)]:
            delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(calls)]
        if not self.over:
            choice["finish_reason"] = None

    def _continuing(self, event: Json) -> Json:
        """As a chunk of the one completion that the agent sees."""
        self._id = self._id or {name: event[name] for name in ("id", "created") if name in event}
        for delta in objects([choice.get("delta") for choice in event.get("choices") or ()]):
            # The official client would join a second role to the first.
            if self._has_role:
                delta.pop("role", None)
            self._has_role |= bool(delta.get("role"))
            for field in _STREAMED:
                if (text := delta.get(field)) and isinstance(text, str):
                    if self._earlier[field] and not self._sent[field]:
                        self._earlier[field] += BETWEEN_ROUNDS
                        delta[field] = BETWEEN_ROUNDS + text
                    self._sent[field].append(text)
        return event | self._id

    def begin(self, *, wary: bool) -> None:
        super().begin(wary=wary)
        for field, sent in self._sent.items():
            self._earlier[field] += "".join(sent)
            sent.clear()

    def _turn(self, reply: Json) -> list[Json]:
        """A server takes reasoning back under the name that it gave it."""
        (message,) = self.dialect.turn(reply)
        return [{self._thinks_in if k == "reasoning_content" else k: v for k, v in message.items()}]

    def _merged(self, reply: Json) -> Json:
        choice = reply["choices"][0]
        calls = [c for c in choice["message"].get("tool_calls") or () if not self._is_page_in(c)]
        if not calls:
            return dict(reply)
        message = choice["message"] | {"tool_calls": calls}
        return reply | {"choices": [choice | {"message": message}]}

    def _told(self, reply: Json) -> Told:
        return [(field, text) for field, text in self._earlier.items() if text]
