"""A ReAct agent: ask the model, run the tools that it asks for, and repeat until it answers."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import hkos

SYSTEM = "Work towards the user's goal. Use the tools when you need them, then answer briefly."


@dataclass(frozen=True)
class Result:
    answer: str
    messages: list[dict[str, Any]]


async def react(
    task: hkos.AsyncTask,
    goal: str,
    *,
    system: str = SYSTEM,
    max_steps: int = 8,
    max_tokens: int | None = None,
) -> Result:
    """A refusal is shown to the model, which may try another way. The last step must answer."""
    tools = await task.tools()
    messages = [{"role": "system", "content": system}, {"role": "user", "content": goal}]
    choice = "auto"
    for steps_left in reversed(range(max(1, max_steps))):
        choice = choice if steps_left else "none"
        reply = await task.llm_infer(
            messages, tools=tools, tool_choice=choice, max_tokens=max_tokens
        )
        messages.append(reply.message)
        if choice == "none" or not (reply.tool_calls or reply.refused):
            break
        if not reply.tool_calls:
            messages.append({"role": "user", "content": "Go on without the call that was refused."})
        results = await asyncio.gather(*(_act(task, call) for call in reply.tool_calls))
        for call, result in zip(reply.tool_calls, results, strict=True):
            # Told only that it failed, a model would ask again, and might pay twice.
            choice = "none" if isinstance(result, hkos.InDoubt) else choice
            shown = {"error": str(result)} if isinstance(result, Exception) else result
            messages.append(
                {
                    "role": "tool",
                    "tool_call_id": call.id,
                    "content": json.dumps(shown, ensure_ascii=False),
                }
            )
    return Result(reply.text, messages)


async def _act(task: hkos.AsyncTask, call: hkos.ToolCall) -> Any:
    try:
        return await task.tool_invoke(call.name, call.args)
    except (hkos.KernelError, ValueError) as error:
        return error
