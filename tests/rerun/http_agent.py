"""Uses each HTTP door through its official client, and prints what it is told."""

import asyncio
import os
import sys

import anthropic
import httpx2
import openai
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

NAMED = {"x-hkos-task": "ticket 7"}
ASK = [{"role": "user", "content": "call wire 1, then wire 500"}]
OTHER = "Thanks." if "changed" in sys.argv else "Go on."
gpt, claude = openai.OpenAI(default_headers=NAMED), anthropic.Anthropic(default_headers=NAMED)


def chat(model, stream):
    def ask(messages):
        if not stream:
            return gpt.chat.completions.create(model=model, messages=messages)
        with gpt.chat.completions.stream(model=model, messages=messages) as events:
            return events.get_final_completion()

    said = ask(ASK).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in said.tool_calls]
    history = [*ASK, said.model_dump(exclude_none=True), *results]
    print(said.content, said.tool_calls, ask(history).choices[0].message.content)


def responses(model, stream):
    def ask(**options):
        if not stream:
            return gpt.responses.create(model=model, **options)
        with gpt.responses.stream(model=model, **options) as events:
            return events.get_final_response()

    said = ask(input=ASK)
    calls = [item for item in said.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    then = ask(input=results, previous_response_id=said.id)
    print(said.output_text, [c.arguments for c in calls], then.output_text)


def messages(model, stream):
    def ask(history):
        if not stream:
            return claude.messages.create(model=model, messages=history, max_tokens=50)
        with claude.messages.stream(model=model, messages=history, max_tokens=50) as events:
            return events.get_final_message()

    said = ask(ASK).content
    results = [{"type": "tool_result", "tool_use_id": b.id} for b in said if b.type == "tool_use"]
    reply = {"role": "user", "content": [*results, {"type": "text", "text": OTHER}]}
    print(said, ask([*ASK, {"role": "assistant", "content": said}, reply]).content)


async def tools():
    headers = NAMED | {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    async with (
        httpx2.AsyncClient(headers=headers) as http,
        Client(streamable_http_client(os.environ["HKOS_MCP_URL"], http_client=http)) as client,
    ):
        print((await client.list_tools()).tools)
        print(await client.call_tool("lookup", {"order": "A1"}))
        print(await client.call_tool("refund", {"amount": 2}))
        print(await client.call_tool("pay", {"amount": 13}))
        print(await client.call_tool("desk_search", {"query": "pens"}))


for door in (chat, responses, messages):
    for model in ("chat", "responses", "messages"):  # Each is relayed by one door.
        for stream in (False, True):
            door(model, stream)
print(gpt.embeddings.create(model="chat", input="a").data)
print(claude.messages.count_tokens(model="messages", messages=ASK))
try:
    gpt.chat.completions.create(model="chat", messages=[{"role": "user", "content": "fail"}])
except openai.BadRequestError as error:
    print(error)
broken = [{"role": "user", "content": "break off"}]
try:
    with claude.messages.stream(model="messages", messages=broken, max_tokens=50) as events:
        for text in events.text_stream:
            print(text, end="")
except anthropic.APIError as error:
    print(error)
asyncio.run(tools())
