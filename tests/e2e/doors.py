"""The three model APIs through their official clients, behind one small interface."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anthropic
import httpx2
import openai
from mcp.client.streamable_http import streamable_http_client

from tests.mcp.kit import REVISIONS, speaking

APIS = ["chat", "responses", "messages"]
STATUS_ERRORS = openai.APIStatusError, anthropic.APIStatusError
API_ERRORS = openai.APIError, anthropic.APIError


@dataclass
class Said:
    text: str
    calls: list[tuple[str, dict]]


class Doors:
    def __init__(self, url, key, **options):
        self.url, self.key = url, key
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, **options)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, **options)

    def ask(self, api, text="hello", *, stream=False, tools=(), max_tokens=50, **extra):
        history = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return getattr(self, f"_{api}")(history, stream, tools, max_tokens, extra)

    def _chat(self, history, stream, tools, max_tokens, extra):
        options = {"model": "m", "messages": history, "max_tokens": max_tokens, **extra}
        if tools:
            options["tools"] = [{"type": "function", "function": {"name": name}} for name in tools]
        if stream:
            with self.openai.chat.completions.stream(**options) as events:
                reply = events.get_final_completion()
        else:
            reply = self.openai.chat.completions.create(**options)
        (choice,) = reply.choices
        calls = [
            (c.function.name, json.loads(c.function.arguments))
            for c in choice.message.tool_calls or ()
        ]
        assert (choice.finish_reason == "tool_calls") == bool(calls)
        return Said(choice.message.content or "", calls)

    def _responses(self, history, stream, tools, max_tokens, extra):
        options = {"model": "m", "input": history, "max_output_tokens": max_tokens, **extra}
        if tools:
            options["tools"] = [
                {"type": "function", "name": name, "parameters": {}} for name in tools
            ]
        if stream:
            with self.openai.responses.stream(**options) as events:
                reply = events.get_final_response()
        else:
            reply = self.openai.responses.create(**options)
        self.response_id = reply.id
        calls = [
            (i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"
        ]
        return Said(reply.output_text, calls)

    def _messages(self, history, stream, tools, max_tokens, extra):
        options = {"model": "m", "messages": history, "max_tokens": max_tokens, **extra}
        if tools:
            options["tools"] = [
                {"name": name, "input_schema": {"type": "object"}} for name in tools
            ]
        if stream:
            with self.anthropic.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = self.anthropic.messages.create(**options)
        calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        assert (reply.stop_reason == "tool_use") == bool(calls)
        return Said("".join(block.text for block in reply.content if block.type == "text"), calls)


def doors(kernel, agent, **options):
    return Doors(kernel.json("status")["url"], kernel.key(agent), **options)


@asynccontextmanager
async def over_mcp(agent, revision=REVISIONS[0]):
    headers = {"authorization": f"Bearer {agent.key}"}
    async with httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False) as http:
        transport = streamable_http_client(f"{agent.url}/mcp", http_client=http)
        async with speaking(transport, revision) as session:
            yield session
