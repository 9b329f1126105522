"""Speaks HTTP by hand, and names no task."""

import json
import os
from urllib.request import Request, urlopen

HEADERS = {
    "authorization": f"Bearer {os.environ['OPENAI_API_KEY']}",
    "content-type": "application/json",
    "accept": "application/json, text/event-stream",
}


def post(url, **body):
    with urlopen(Request(url, json.dumps(body).encode(), HEADERS)) as reply:
        if session := reply.headers["mcp-session-id"]:
            HEADERS["mcp-session-id"] = session
        return reply.read().decode()


def ask(history):
    reply = post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", model="m", messages=history)
    return json.loads(reply)["choices"][0]["message"]


def mcp(method, **params):
    return post(os.environ["HKOS_MCP_URL"], jsonrpc="2.0", id=1, method=method, params=params)


history = [{"role": "user", "content": "Where is A1?"}]
history.append(ask(history))
me = {"name": "bare", "version": "1"}
mcp("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=me)
found = mcp("tools/call", name="lookup", arguments={"order": "A1"})
print(ask([*history, {"role": "user", "content": found}]))
