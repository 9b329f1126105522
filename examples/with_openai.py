"""The openai package, on Chat Completions. It reads OPENAI_BASE_URL and OPENAI_API_KEY."""

import openai
from pydantic import BaseModel


class Payment(BaseModel):
    """Send an amount to an account."""

    account: str
    amount: int


client = openai.OpenAI()
tools = [openai.pydantic_function_tool(Payment, name="send_money")]
messages = [{"role": "user", "content": "Send 40 to acct-1. After that, send 500 to acct-2."}]

while True:
    completion = client.chat.completions.parse(model="default", messages=messages, tools=tools)
    message = completion.choices[0].message
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        payment = call.function.parsed_arguments
        print(f"sent {payment.amount} to {payment.account}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "done"})

print(message.content)
