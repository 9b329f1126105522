"""A scripted model that rejects what a provider would, in each of the three APIs."""

import itertools
import json
import re
from dataclasses import dataclass, field

from hkos.abi.chat import Reply, ToolCall, Usage
from hkos_fastpath.apis import APIS
from tests.modelserver import Answer, ModelServer

READ, WRITTEN = 100, 10
MOVED = (
    "messages.1.content.0: Invalid `signature` in `thinking` block."
    " The block is bound to a different conversation."
)
BROKEN = "cut here"
"""In a stream, arguments that end with this value stop being JSON there."""


class Rejected(Exception):
    pass


def require(holds, why):
    if not holds:
        raise Rejected(why)


@dataclass
class Turn:
    """What the model is to say. A call is a name and its arguments, and perhaps an id."""

    text: str = ""
    calls: list[tuple] = field(default_factory=list)
    thinks: bool = False


@dataclass
class Seen:
    """A request, whatever its API."""

    body: dict
    tools: list[str]
    rows: list[tuple]
    """("user" | "model", text), ("thought", signature), ("call", id, name), ("result", id, text)
    and ("image",)."""

    def of(self, kind):
        return [row[-1] for row in self.rows if row[0] == kind]

    @property
    def text(self):
        return json.dumps(self.rows)


class Strict(ModelServer):
    def __init__(self):
        super().__init__()
        self.answer = self._answer
        self._numbers = itertools.count()
        self.bound = None
        """If a dict, signed thinking is taken back only after what it was written after."""
        self.play()

    def play(self, *script):
        """Each is a turn, an `Answer`, or a function from what is seen to either."""
        self.script, self.seen, self.rejected = list(script), [], []

    def _answer(self, body):
        api = body["model"]
        try:
            tools = [tool.get("function", tool)["name"] for tool in body.get("tools", ())]
            seen = Seen(body, tools, list(READERS[api](body)))
            _check(seen, api)
        except Rejected as why:
            self.rejected.append(str(why))
            return Answer(str(why), status=400)
        if self.bound is not None and self._has_moved_thinking(seen):
            return Answer(MOVED, status=400)
        self.seen.append(seen)
        turn = self.script.pop(0) if self.script else Turn("done")
        turn = turn(seen) if callable(turn) else turn
        return turn if isinstance(turn, Answer) else Answer(raw=self._written(api, body, turn))

    def _has_moved_thinking(self, seen):
        thoughts = [(n, row[1]) for n, row in enumerate(seen.rows) if row[0] == "thought"]
        return any(self.bound[seal] != (seen.tools, seen.rows[:n]) for n, seal in thoughts)

    def _written(self, api, body, turn):
        n = next(self._numbers)
        if self.bound is not None:
            self.bound[f"signed-{n}"] = self.seen[-1].tools, self.seen[-1].rows
        calls = [
            ToolCall(id[0] if id else f"call_{n}_{k}", name, json.dumps(arguments))
            for k, (name, arguments, *id) in enumerate(turn.calls)
        ]
        thought = f"thought {n}" * turn.thinks
        seal = f"signed-{n}" * (turn.thinks and api != "chat")
        stop = "tools" if calls else "end"
        reply = Reply(turn.text, calls, stop, Usage(READ, WRITTEN), thought, seal)
        writer = APIS[api].writer(APIS[api].parse(json.dumps(body).encode()))
        if not body.get("stream"):
            return [writer.whole(reply)]
        words = [] if seal else re.findall(r"\s*\S+", turn.text)
        pieces = [writer.piece("", thought), *(writer.piece(w, "") for w in words)]
        return [*pieces, writer.end(reply).replace(rb"%b\"}" % BROKEN.encode(), b"")]


def _check(seen, api):
    require(len(set(seen.tools)) == len(seen.tools), "two tools have one name")
    require(json.dumps(seen.body).count('"cache_control"') <= 4, "too many cache marks")
    require(len(set(seen.of("thought"))) == len(seen.of("thought")), "a thought is repeated")
    if isinstance(choice := seen.body.get("tool_choice"), dict):
        name = choice.get("function", choice).get("name")
        require(name in (None, *seen.tools), "the chosen tool is not offered")
    ids = [row[1] for row in seen.rows if row[0] == "call"]
    require(api != "messages" or len(set(ids)) == len(ids), "two calls have one id")
    waiting, answering = [], False
    for (kind, *rest), (following, *_) in itertools.pairwise([*seen.rows, ("end",)]):
        if kind == "result":
            require(waiting and waiting.pop(0) == rest[0], "a result is out of place")
            require(rest[1].strip(), "a result is blank")
        elif kind != "image":
            require(not (waiting and (answering or kind == "user")), "a call has no result")
            waiting += rest[:1] * (kind == "call")
        answering = kind in ("result", "image")
        require(kind != "thought" or following in ("model", "call"), "a thought leads nowhere")
    require(not waiting, "the last call has no result")


def _content(kind, content, *id):
    parts = [{"text": content}] if isinstance(content, str) else content or []
    text = "".join(part.get("text", "") for part in parts)
    if text or id:
        yield kind, *id, text
    yield from (("image",) for part in parts if "image" in part.get("type", ""))


def _speaker(message):
    return "model" if message["role"] == "assistant" else "user"


def _chat(body):
    for message in body["messages"]:
        if message["role"] == "tool":
            yield from _content("result", message["content"], message["tool_call_id"])
            continue
        require(message.get("tool_calls") != [], "tool_calls is empty")
        require(message["role"] in ("system", "user", "assistant"), "no such role")
        if thought := message.get("reasoning_content"):
            yield "thought", thought
        yield from _content(_speaker(message), message.get("content"))
        for call in message.get("tool_calls") or ():
            yield "call", call["id"], call["function"]["name"]


def _responses(body):
    ids = [item["id"] for item in body["input"] if item.get("id")]
    require(len(set(ids)) == len(ids), "two items have one id")
    for item in body["input"]:
        match item.get("type", "message"):
            case "message":
                yield from _content(_speaker(item), item["content"])
            case "reasoning":
                yield "thought", item["encrypted_content"]
            case "function_call":
                yield "call", item["call_id"], item["name"]
            case _:
                yield from _content("result", item["output"], item["call_id"])


def _messages(body):
    for n, message in enumerate(body["messages"]):
        require(message["role"] == ("user", "assistant")[n % 2], "roles must alternate")
        require(content := message["content"], "a message is empty")
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            match block["type"]:
                case "thinking" | "redacted_thinking":
                    yield "thought", block.get("signature") or block["data"]
                case "tool_use":
                    yield "call", block["id"], block["name"]
                case "tool_result":
                    yield from _content("result", block["content"], block["tool_use_id"])
                case _:
                    require(block.get("text", ".").strip(), "a text is blank")
                    yield from _content(_speaker(message), [block])


READERS = {"chat": _chat, "responses": _responses, "messages": _messages}
