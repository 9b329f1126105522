"""The HKOS SDK, with a tool that the kernel runs. It reads HKOS_KEY."""

import hkos

messages = [{"role": "user", "content": "Refund 40 to acct-1. After that, refund 500 to acct-2."}]

with hkos.connect(tools=["refund"]) as task:
    while (reply := task.llm_infer(messages, tools=task.tools())).tool_calls:
        messages.append(reply.message)
        for call in reply.tool_calls:
            try:
                result = task.tool_invoke(call.name, call.args)
            except (hkos.Denied, hkos.OverBudget) as refusal:
                result = str(refusal)
            print(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(reply.text)
