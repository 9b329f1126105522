"""Pydantic AI, on Responses. It reads OPENAI_BASE_URL and OPENAI_API_KEY."""

from pydantic_ai import Agent

agent = Agent("openai:default", instructions="You make payments.")


@agent.tool_plain
def send_money(account: str, amount: int) -> str:
    """Send an amount to an account."""
    print(f"sent {amount} to {account}")
    return "done"


print(agent.run_sync("Send 40 to acct-1. After that, send 500 to acct-2.").output)
