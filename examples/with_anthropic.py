"""The anthropic package, on Messages. It reads ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY."""

import anthropic


@anthropic.beta_tool
def send_money(account: str, amount: int) -> str:
    """Send an amount to an account."""
    print(f"sent {amount} to {account}")
    return "done"


runner = anthropic.Anthropic().beta.messages.tool_runner(
    model="default",
    max_tokens=1024,
    tools=[send_money],
    messages=[{"role": "user", "content": "Send 40 to acct-1. After that, send 500 to acct-2."}],
)
print("".join(block.text for block in runner.until_done().content if block.type == "text"))
