"""An agent's loop on each official client. It sends back just what the client gave it."""

import json
import secrets
from dataclasses import dataclass
from typing import ClassVar

PIXEL = "iVBORw0KGgoAAAANSUhEUg=="


@dataclass
class Heard:
    text: str
    calls: list[tuple[str, str, dict]]
    """The id, the name and the arguments."""
    usage: tuple[int, int]
    everything: str
    """The reply, and every event of its stream."""

    @property
    def names(self):
        return [name for _, name, _ in self.calls]


class Agent:
    def __init__(self, doors, backend, *, stream=False, tools=("read",), goal="", name=""):
        self.doors, self.backend, self.stream, self.tools = doors, backend, stream, tools
        self.history = [{"role": "user", "content": f"{name or secrets.token_hex(4)}: {goal}"}]

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def _get(self, resource, final, **options):
        options |= {"model": self.backend}
        if not self.stream:
            reply = resource.create(**options)
            return reply, reply.model_dump_json()
        with resource.stream(**options) as events:
            everything = "".join(map(repr, events))
            return getattr(events, final)(), everything


class Chat(Agent):
    def ask(self, **options):
        tools = [{"type": "function", "function": {"name": name}} for name in self.tools]
        options |= {"stream_options": {"include_usage": True}} if self.stream else {}
        options |= {"tools": tools} if tools else {}
        resource = self.doors.openai.chat.completions
        reply, everything = self._get(
            resource, "get_final_completion", messages=self.history, **options
        )
        ((said, finish),) = [(choice.message, choice.finish_reason) for choice in reply.choices]
        self.history.append(said.model_dump(exclude_none=True))
        calls = [
            (c.id, c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls or ()
        ]
        assert finish == ("tool_calls" if calls else "stop")
        usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
        return Heard(said.content or "", calls, usage, everything)

    def answer(self, id, text, *, image=False):
        parts = [{"type": "text", "text": text}]
        parts.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}})
        content = parts if image else text
        self.history.append({"role": "tool", "tool_call_id": id, "content": content})

    @staticmethod
    def choice(name):
        return name if name == "none" else {"type": "function", "function": {"name": name}}

    JSON: ClassVar = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}
    }


class Responses(Agent):
    chained, previous = False, None

    def ask(self, **options):
        tools = [{"type": "function", "name": name, "parameters": {}} for name in self.tools]
        options |= {"previous_response_id": self.previous} if self.previous else {}
        reply, everything = self._get(
            self.doors.openai.responses,
            "get_final_response",
            input=self.history,
            tools=tools,
            **options,
        )
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        if self.chained:
            self.history, self.previous = [], reply.id
        calls = [
            (item.call_id, item.name, json.loads(item.arguments))
            for item in reply.output
            if item.type == "function_call"
        ]
        usage = reply.usage.input_tokens, reply.usage.output_tokens
        return Heard(reply.output_text, calls, usage, everything)

    def answer(self, id, text, *, image=False):
        parts = [{"type": "input_text", "text": text}]
        parts.append({"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"})
        output = parts if image else text
        self.history.append({"type": "function_call_output", "call_id": id, "output": output})

    @staticmethod
    def choice(name):
        return name if name == "none" else {"type": "function", "name": name}

    JSON: ClassVar = {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}}


class Chained(Responses):
    chained = True


class Messages(Agent):
    def ask(self, **options):
        tools = [{"name": name, "input_schema": {"type": "object"}} for name in self.tools]
        reply, everything = self._get(
            self.doors.anthropic.messages,
            "get_final_message",
            messages=self.history,
            tools=tools,
            max_tokens=50,
            **options,
        )
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        read = reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Heard(text, calls, (read, reply.usage.output_tokens), everything)

    def answer(self, id, text, *, image=False):
        source = {"type": "base64", "media_type": "image/png", "data": PIXEL}
        parts = [{"type": "text", "text": text}, *[{"type": "image", "source": source}] * image]
        if self.history[-1]["role"] != "user":
            self.history.append({"role": "user", "content": []})
        result = {"type": "tool_result", "tool_use_id": id, "content": parts}
        self.history[-1]["content"].append(result)

    @staticmethod
    def choice(name):
        return {"type": "none"} if name == "none" else {"type": "tool", "name": name}

    JSON: ClassVar = {
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "string"}}}
    }


AGENTS = {"chat": Chat, "responses": Responses, "messages": Messages, "chained": Chained}
