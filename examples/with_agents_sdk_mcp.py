"""The OpenAI Agents SDK, with the kernel's own tools from /mcp. One key serves both doors."""

import asyncio
import os

from agents import Agent, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp

set_tracing_disabled(True)  # or it sends each run, and the kernel's key, to OpenAI


async def main() -> None:
    door = {
        "url": os.environ["OPENAI_BASE_URL"].removesuffix("/v1") + "/mcp",
        "headers": {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    }
    # The SDK would give up on a tool after 5 s, and the kernel allows one 30.
    async with MCPServerStreamableHttp(door, client_session_timeout_seconds=60) as kernel:
        agent = Agent(name="clerk", instructions="You make refunds.", mcp_servers=[kernel])
        result = await Runner.run(agent, "Refund 40 to acct-1. After that, refund 500 to acct-2.")
    print(result.final_output)


asyncio.run(main())
