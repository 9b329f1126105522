"""The OpenAI Agents SDK, on Responses. It reads OPENAI_BASE_URL and OPENAI_API_KEY."""

from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)  # or it sends each run, and the kernel's key, to OpenAI


@function_tool
def send_money(account: str, amount: int) -> str:
    """Send an amount to an account."""
    print(f"sent {amount} to {account}")
    return "done"


agent = Agent(name="clerk", instructions="You make payments.", tools=[send_money])
result = Runner.run_sync(agent, "Send 40 to acct-1. After that, send 500 to acct-2.")
print(result.final_output)
